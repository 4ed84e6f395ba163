"""`micro_batch_size=auto`: halves the size when memory runs out, at the same place in every replay."""

import copy
import gc
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from onward.backend.device import is_too_large
from onward.data.batch import Batching
from onward.errors import RunError
from onward.metrics.progress import Progress
from onward.parallel.ranks import Ranks
from onward.run.directory import Run
from onward.run.events import EventLog
from onward.run.record import Phase, Shrink

log = logging.getLogger(__name__)

T = TypeVar("T")

_UNHALVED = "before training's first halving"

OTHER_CURES = (
    "memory.recompute=true, precision=bf16, strategy=fsdp with more ranks, shorter samples, a smaller model, "
    "or a device with more memory"
)


class ShrunkError(RunError):
    """The attempt must end, and the next will have smaller micro-batches."""


class MicroBatchSizes:
    """Owns the sizes in training and in evaluation, which has its own so that it cannot change what is trained.

    Each halving is in the run's record at once. A resume from an earlier checkpoint meets it again there, even if
    the memory would now suffice.
    """

    def __init__(
        self, batching: Batching, progress: Progress, ranks: Ranks, events: EventLog, *, auto: bool
    ) -> None:
        self.auto = auto
        self._batching = batching
        self._progress = progress
        self._ranks = ranks
        self._events = events
        self._run: Run | None = None
        self._shrinks: list[Shrink] = []
        self._in_use: dict[str, int] = {}  # by phase, as the events have it

    def attach(self, run: Run) -> None:
        self._run = run
        if self.auto:
            self._shrinks = self._ranks.on_first(lambda: run.read().shrinks)

    def _place(self) -> list[int]:
        return [self._progress.state.epoch, self._progress.offset]

    def _size(self, phase: Phase) -> int:
        here = self._place()
        sizes = [each.size for each in self._shrinks if each.phase == phase and each.place <= here]
        usual = self._batching.micro_batch_size
        if phase == "evaluation":  # a loss may depend on the size, as one with in-batch negatives does
            usual = self._in_use.get(_UNHALVED, usual)
        return min(usual, self._in_use.get(phase, usual), *sizes)

    def follow(self) -> bool:
        """Before a batch is fetched. True if the size has changed, so that nothing read ahead may be used."""
        size = self._size("training") if self._shrinks else self._batching.micro_batch_size
        changed = size != self._batching.micro_batch_size
        if changed:
            self._in_use.setdefault(_UNHALVED, self._batching.micro_batch_size)
        self._batching.micro_batch_size = size
        return changed

    def announce(self, phase: Phase) -> None:
        """Once the size has been seen to fit, so that several halvings in one place are one event."""
        size = self._size(phase)
        halved = any(each.phase == phase and each.size == size for each in self._shrinks)
        if halved and size != self._in_use.get(phase):
            self._in_use[phase] = size
            text = f"Ran out of memory in {phase}. Its micro-batches have {size} sample{'s' * (size > 1)} from here on."
            self._events.add(self._progress.state.step, "shrink", text)
            log.warning(f"At step {self._progress.state.step}: {text}")

    def shrink(self, phase: Phase, error: Exception, *, can_redo: bool = True) -> None:
        """Returns if the work is to be redone in this process. Ranks cannot agree on that inside a failed pass."""
        can_redo = can_redo and self._ranks.size == 1
        if not (self.auto and is_too_large(error) and (can_redo or self._run)):
            raise error
        size = self._size(phase)
        if size == 1:
            cause = next(iter(str(error).splitlines()), "on the host")
            raise RunError(
                f"Out of memory in {phase} with one sample at a time ({cause}). Try {OTHER_CURES}."
            ) from error
        halved = Shrink(phase, self._progress.state.step, self._place(), (size + 1) // 2)
        self._shrinks.append(halved)
        if self._run is not None:
            with self._run.editing() as record:
                if halved not in record.shrinks:
                    record.shrinks.append(halved)
        if not can_redo:
            raise ShrunkError(
                f"Rank {self._ranks.rank} ran out of memory in {phase} after step {halved.step}, so the run starts "
                f"again, with micro-batches of {halved.size} from there. Onward's launchers do that by themselves; "
                "a script must be run again, as by torchrun --max-restarts."
            ) from error

    def evaluate(self, evaluation: Callable[[], T]) -> T:
        """`evaluation` must leave no trace if it fails."""
        while self.auto:
            usual = self._batching.micro_batch_size
            size = self._size("evaluation")
            try:
                self._batching.micro_batch_size = size
                return evaluation()
            except Exception as error:
                self.shrink("evaluation", error)
            finally:
                self._batching.micro_batch_size = usual
            release_memory()
        return evaluation()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._in_use)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_use = dict(state) if self.auto else {}


def release_memory() -> None:
    """Call it outside the `except` block, whose traceback holds the activations."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def copy_state(task: Any) -> Any:
    """Without copying its parameters, such as a teacher's, which no forward pass changes."""
    state = task.state_dict()
    names = dict(task.named_parameters()).keys() & state if isinstance(task, nn.Module) else ()
    return copy.deepcopy(state, {id(state[name]): state[name] for name in names})
