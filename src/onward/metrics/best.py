"""The best evaluations of a run."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from onward.config.direction import describe_doubtful_mode
from onward.config.schema import EvalSettings

log = logging.getLogger(__name__)


class BestScores:
    """Owns the best values of `eval.metric`. One that is not finite is never among them."""

    def __init__(self, settings: EvalSettings, keep: int) -> None:
        if doubt := describe_doubtful_mode(settings.metric, settings.mode):
            log.warning(doubt, extra={"kept": True})
        self._rule = [settings.metric, settings.mode]
        self._keep = keep
        self._leaders: list[tuple[float, int]] = []
        self.evaluated_step: int | None = None
        self._latest: float | None = None
        self._diverged = False  # the newest value was not finite
        self.outdated = False  # a rollback at its step has replaced the weights that it is of
        self.era = 0  # as a checkpoint's

    def add(self, step: int, value: float) -> bool:
        """Whether this step's checkpoint is one to keep."""
        self.evaluated_step = step
        self.outdated = False
        self._latest = value if math.isfinite(value) else None
        self._diverged = self._latest is None
        if self._latest is not None:
            ranked = sorted(
                [*self._leaders, (value, step)], key=lambda pair: pair[0], reverse=self._rule[1] == "max"
            )
            self._leaders = ranked[: max(1, self._keep)]
        return (value, step) in self._leaders[: self._keep]

    def begin_era(self) -> None:
        self.era += 1
        self._leaders = []
        self._latest = None
        self._diverged = False

    def inherit(self, scores: list[tuple[float, int]]) -> None:
        """Those of the checkpoints that a fork was given, best first. Its source may have pruned a better one."""
        if self._keep and self._leaders and self._leaders[0] not in scores:
            self._leaders = scores[: self._keep]

    def note_rollback(self, step: int) -> None:
        self.outdated = self.outdated or step == self.evaluated_step

    def at(self, step: int) -> float | None:
        return self._latest if step == self.evaluated_step else None

    def last(self) -> float | None:
        if self.evaluated_step is None or self.outdated or (self._latest is None and not self._diverged):
            return None
        return math.nan if self._latest is None else self._latest

    def best(self) -> dict[str, Any] | None:
        if not self._leaders:
            return None
        return dict(zip(("metric", "mode", "value", "step"), (*self._rule, *self._leaders[0]), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            "rule": self._rule,
            "leaders": self._leaders,
            "step": self.evaluated_step,
            "latest": self._latest,
            **({"outdated": True} if self.outdated else {}),
            **({"era": self.era} if self.era else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.evaluated_step = state["step"]
        self.outdated = state.get("outdated", False)
        self.era = state.get("era", 0)
        comparable = state["rule"] == self._rule
        self._leaders = state["leaders"] if comparable else []
        self._latest = state["latest"] if comparable else None
        self._diverged = comparable and self._latest is None
