"""The checkpoints that a rollback may go back to."""

from collections.abc import Mapping
from typing import Any

from onward.train.recovery.spikes import LASTING


class Anchors:
    """Owns the steps of two checkpoints: the anchor, and a newer one on trial. They follow from update counts alone."""

    def __init__(self, window: int) -> None:
        self._every = max(LASTING, window // 2)
        self.sound: int | None = None
        self._on_trial: int | None = None

    def steps(self) -> list[int]:
        return [step for step in (self.sound, self._on_trial) if step is not None]

    def start_at(self, step: int | None) -> None:
        self.sound = step
        self._on_trial = None

    def keep_only(self, saved: list[int]) -> None:
        """A fork, or a resume that passed over a damaged checkpoint, may lack them."""
        self.sound = self.sound if self.sound in saved else None
        self._on_trial = self._on_trial if self._on_trial in saved else None

    def trial_ends_at(self, step: int) -> bool:
        return self._on_trial is not None and step >= self._on_trial + LASTING

    def end_trial(self, *, passed: bool) -> None:
        self.start_at(self._on_trial if passed else self.sound)

    def propose(self, step: int) -> bool:
        """Whether this step is to be saved, as the next on trial."""
        if step % self._every:
            return False
        self._on_trial = step
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"sound": self.sound, "on_trial": self._on_trial}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sound = state["sound"]
        self._on_trial = state["on_trial"]
