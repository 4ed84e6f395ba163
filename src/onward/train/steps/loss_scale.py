"""fp16's loss scale, with the rule and constants of `torch.amp.GradScaler`.

That class would check and unscale the gradients in passes of its own, with a synchronisation each.
"""

from typing import Any


class LossScale:
    """Owns the scale, and the count of good updates since it last changed. It is 1 unless `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.value = 65536.0 if enabled else 1.0
        self._good = 0

    def succeed(self) -> None:
        self._good += self._enabled
        if self._good == 2000:
            self.value = min(self.value * 2, 2.0**40)
            self._good = 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is at its floor, so that it cannot be to blame."""
        above = self.value > 1
        self.value = max(1.0, self.value / 2)
        self._good = 0
        return above

    def state_dict(self) -> dict[str, Any] | None:
        return {"value": self.value, "good": self._good} if self._enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._enabled:
            self.value = state["value"]
            self._good = state["good"]
