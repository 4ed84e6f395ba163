"""Where the loop stands between two updates, and what all ranks must do at the same one."""

import gc
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from onward import signals
from onward.checkpoint.checkpointer import Checkpointer
from onward.config.spans import parse_span
from onward.data.batch import Batch
from onward.metrics.progress import Progress
from onward.optim.components import Components
from onward.train.attempt import Attempt

Outcome = Literal["paused", "finished", "at_rung"]

# After an update that took longer, another exchange costs nothing, and a signal should not wait for the next.
_LONG_UPDATE_SECONDS = 0.25
# A full collection takes a tenth of a second or more, and all ranks wait for any that makes one.
_COLLECT_GARBAGE_EVERY = parse_span("60s", "garbage")


class LoopState:
    """Owns where the loop stands between two updates, so that a pause may fall anywhere among these."""

    def __init__(self, pending_actions: list[str]) -> None:
        self.pending_actions = pending_actions  # of `eval`, `epoch` and `save`, in order
        self.epoch_open = False
        self.drops = 0  # in a row
        self.lost_turns = 0  # updates in a row that lost a later turn
        self.stop_reason: str | None = None
        self.batch: Batch | None = None  # for hooks, during an update
        self.updates = 0  # in this attempt

    def state_dict(self) -> dict[str, Any]:
        return {
            "owed": list(self.pending_actions),
            "epoch_open": self.epoch_open,
            "drops": self.drops,
            "lost_turns": self.lost_turns,
            "stop_reason": self.stop_reason,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pending_actions[:] = state["owed"]
        self.epoch_open = state["epoch_open"]
        self.drops = state["drops"]
        self.stop_reason = state["stop_reason"]
        self.lost_turns = state.get("lost_turns", 0)


@dataclass
class Coordinator:
    """Owns what the ranks have agreed on: a signal or a stop, and so when the loop ends."""

    state: LoopState
    progress: Progress
    components: Components
    checkpointer: Checkpointer
    attempt: Attempt
    hooked: bool  # hooks run after the ranks have spoken in an update, and may ask to stop

    def __post_init__(self) -> None:
        self._ranks = self.attempt.ranks
        self._watchdog = self.attempt.watchdog
        self._rung = self.attempt.next_rung()
        ticket = self._ranks.on_first(lambda: self.attempt.run.read().ticket)
        self._until = ticket.until if ticket else None
        self.signal = 0  # the one that pauses the run, once all ranks know of it
        self._stop_agreed = False

    def outcome(self) -> Outcome | None:
        """None while training goes on."""
        if self.signal:
            return "paused"
        if self.finished():
            return "finished"
        return "at_rung" if self._rung is not None and self.progress.reached(self._rung) else None

    def finished(self) -> bool:
        ended = self.progress.reached(self.progress.duration) or self.components.all_stopped()
        stopped = self.state.stop_reason is not None and (self._stop_agreed or self._ranks.size == 1)
        return ended or stopped

    def position(self) -> list[int]:
        """As the run's history has it. A step alone will not do: batches may have been dropped since."""
        counters = self.progress.state
        owed = sum(action != "save" for action in self.state.pending_actions)
        return [counters.step, counters.epoch, self.progress.offset, owed]

    def _is_far_enough(self) -> bool:
        """For a launch that repeats a stretch of another run. Where that one finished, so does this."""
        if self._until is None:
            return False
        here = self.position()
        return here[:3] >= self._until[:3] and here[3] <= self._until[3] and not self.finished()

    def needs_sync(self) -> bool:
        """Whether this rank has news for all to agree on."""
        return bool(signals.pending()) or self.state.stop_reason is not None or self.checkpointer.ready()

    def must_meet(self, news: bool, seconds: float) -> bool:
        """After a batch. The ranks spoke during it, and need to again only if something may have happened."""
        if self._ranks.size == 1:
            return True
        if self.progress.due(_COLLECT_GARBAGE_EVERY):
            gc.collect()
        self._watchdog.check_in()
        if news or self.state.pending_actions or self._is_far_enough():
            return True
        return (self.hooked or seconds > _LONG_UPDATE_SECONDS) and self._ranks.any(self.needs_sync())

    def agree(self) -> None:
        """All ranks learn of any one's signal or stop, and of a save that all have completed."""
        self._watchdog.check_in()
        saved = True
        own = signals.pending(), self.state.stop_reason is not None, self.checkpointer.ready()
        # Alone, this comes after every update, where each call counts.
        for number, stops, ready in [own] if self._ranks.size == 1 else self._ranks.gather_numbers(own):
            self.signal = self.signal or int(number)
            self._stop_agreed = self._stop_agreed or bool(stops)
            saved = saved and bool(ready)
        for reason in self._ranks.gather(self.state.stop_reason) if self._stop_agreed else ():
            if reason is not None:
                self.state.stop_reason = reason
        if not self.signal and self._is_far_enough():
            self.attempt.run.stop_request.touch()  # or its launcher may start it again
            self.signal = signal.SIGTERM.value
        if saved:
            self.checkpointer.collect()
            self.agree()  # `after_save` may have asked to stop


@contextmanager
def garbage_collected_together() -> Iterator[None]:
    """Inside, only the coordinator makes a full collection. Young objects are still collected by Python."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
