"""What the training loop keeps between two updates."""

from collections.abc import Mapping
from typing import Any

from onward import signals
from onward.checkpoint.checkpointer import Checkpointer
from onward.data.batch import Batch


class LoopState:
    """Owns where the loop stands between two updates, so that a pause may fall anywhere among these."""

    def __init__(self, pending_actions: list[str]) -> None:
        self.pending_actions = pending_actions  # of `eval`, `epoch` and `save`, in order
        self.epoch_open = False
        self.drops = 0  # in a row
        self.lost_turns = 0  # updates in a row that lost a later turn
        self.stop_reason: str | None = None
        self.batch: Batch | None = None  # for hooks, during an update

    def needs_sync(self, checkpointer: Checkpointer) -> bool:
        """Whether this rank has something for all to agree on."""
        return bool(signals.pending()) or self.stop_reason is not None or checkpointer.ready()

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
