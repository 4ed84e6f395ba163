"""The counters of a run, and the spans that are measured against them."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from onward.config.spans import Span
from onward.data.batch import Batch

_INDEX = {"updates": 0, "epochs": 1, "samples": 2, "tokens": 3, "seconds": 4}
# 0.3 epochs of 10 samples must end at the third, though 3 / 10 and 0.1 * 3 are different floats.
_SLACK = 1 + 1e-12

_Marks = tuple[float, ...]  # one for each unit


@dataclass
class State:
    """`trainer.state`. Dropped batches count only in `dropped`."""

    step: int = 0  # updates made
    epoch: int = 0  # epochs closed; it moves on after `after_epoch`
    samples: int = 0
    tokens: float = 0  # units of `Loss.count`
    time: float = 0.0  # seconds of training, over all attempts, without evaluation and saving
    epoch_step: int = 0
    epoch_samples: int = 0
    epoch_tokens: float = 0
    dropped: int = 0


class Progress:
    """Owns the counters and the position in the epoch, and says which spans are due or reached."""

    def __init__(self, state: State, duration: Span, batch_size: int, epoch_length: int | None) -> None:
        self.state = state
        self.duration = duration
        self._batch_size = batch_size
        self._countable = epoch_length is not None
        # In samples; for a stream in batches, and known once its first epoch has ended.
        self._length = epoch_length
        self.offset = 0
        self.epoch_over = False
        # Updates made, less those that this batch size would have needed: not 0 once it has been changed.
        self._skew = 0
        # The marks on either side of the current update, and those of the last one that was made.
        self._before = self._after = self._made = self._now = self._marks()

    def _marks(self) -> _Marks:
        state = self.state
        return state.step, self._epochs(self.offset, self.epoch_over), state.samples, state.tokens, state.time

    def _epochs(self, offset: int, over: bool) -> float:
        if over or not self._length:
            return self.state.epoch + over
        return self.state.epoch + min(offset, self._length - 1) / self._length

    def begin_update(self, batch: Batch, count: float, seconds: float) -> None:
        """Say what the update that is about to be made amounts to."""
        state = self.state
        epochs = self._epochs(self.offset + batch.stride, batch.last)
        self._before = self._made
        self._after = (
            state.step + 1,
            epochs,
            state.samples + batch.samples,
            state.tokens + count,
            state.time + seconds,
        )

    def advance(self, batch: Batch, count: float) -> None:
        state = self.state
        tokens = int(count) if count.is_integer() else count
        state.step += 1
        state.samples += batch.samples
        state.tokens += tokens
        state.epoch_step += 1
        state.epoch_samples += batch.samples
        state.epoch_tokens += tokens
        state.time = self._after[-1]
        self.offset += batch.stride
        self.epoch_over = batch.last
        self._made = self._now = self._after

    def skip(self, batch: Batch) -> None:
        self.offset += batch.stride
        self.epoch_over = batch.last
        self._now = self._marks()

    def batches_before(self, batch: Batch) -> int:
        """In its epoch, with those that were dropped. A stream's offset counts batches."""
        return self.offset if isinstance(batch.origin, str) else math.ceil(self.offset / self._batch_size)

    def close_epoch(self) -> None:
        if not self._countable:
            self._length = self.offset
        state = self.state
        state.epoch += 1
        state.epoch_step = state.epoch_samples = state.epoch_tokens = 0
        self.offset = 0
        self.epoch_over = False

    def reached(self, span: Span) -> bool:
        span = span.of(self.duration)
        return self._now[_INDEX[span.unit]] * _SLACK >= span.amount

    def due(self, span: Span | None) -> bool:
        """Whether the current update crosses a multiple of `span`."""
        if span is None:
            return False
        span = span.of(self.duration)
        index = _INDEX[span.unit]
        every = span.amount / _SLACK
        return self._after[index] // every > self._before[index] // every

    def exact_updates(self, span: Span) -> int | None:
        """The updates from the run's start to `span`, where they can be counted in advance."""
        span = span.of(self.duration)
        if span.unit == "updates" or span.amount == 0:
            return math.ceil(span.amount / _SLACK)
        by_position = span.unit == "epochs" or (span.unit == "samples" and not self._skew)
        if by_position and self._countable and self._length:
            samples = math.ceil(span.amount * (self._length if span.unit == "epochs" else 1) / _SLACK)
            return max(0, self._batches_to(*divmod(samples, self._length)) + self._skew)
        return None

    def updates(self, span: Span) -> float:
        """As `exact_updates`, or else at the average pace so far. Infinite while there is no pace."""
        if (exact := self.exact_updates(span)) is not None:
            return exact
        span = span.of(self.duration)
        covered = self._after[_INDEX[span.unit]]
        return math.ceil(span.amount * self._after[0] / covered / _SLACK) if covered else math.inf

    def _batches_to(self, epoch: int, offset: int) -> int:
        per_epoch = math.ceil((self._length or 0) / self._batch_size)
        return epoch * per_epoch + math.ceil(offset / self._batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": asdict(self.state),
            "offset": self.offset,
            "epoch_over": self.epoch_over,
            "batch_size": self._batch_size,
            "length": self._length,
            "skew": self._skew,
            "before": self._before,
            "made": self._made,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self.state).update(saved["state"])
        self.offset = saved["offset"]
        self.epoch_over = saved["epoch_over"]
        self._skew = saved["skew"]
        self._before = saved["before"]
        self._after = self._made = saved["made"]
        if not self._countable:
            self._length = saved["length"]
        elif (saved["batch_size"], saved["length"]) != (self._batch_size, self._length):
            self.epoch_over = self.epoch_over or self.offset >= (self._length or 0)
            here = (self.state.epoch + 1, 0) if self.epoch_over else (self.state.epoch, self.offset)
            self._skew = self.state.step - self._batches_to(*here)
        self._now = self._marks()
