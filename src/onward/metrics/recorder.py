"""Gathers what is logged into the journal's records, with one value for each name and step."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.metrics import media
from onward.metrics.progress import State
from onward.parallel.mesh import is_shard
from onward.run.journal import Journal

log = logging.getLogger(__name__)


class Recorder:
    """Owns what is logged at the current step. Every rank keeps that, and the one with a journal writes it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.on_record: Callable[[dict[str, Any]], None] | None = None  # it may log more
        self.journal: Journal | None = None
        self.media: Path | None = None
        self._step = -1
        self._written: dict[str, float] = {}  # at `_step`
        self._pending: dict[str, float] = {}
        self._repeated: set[str] = set()
        self._flushing = False
        self._opening: dict[str, float] | None = None

    def log(self, values: Mapping[Any, Any], prefix: str = "") -> None:
        """A user's values, which may be nested, and may be tensors, text or images."""
        if not isinstance(values, Mapping):
            raise InputError(f"trainer.log takes a dict of names and values, not a {type(values).__name__}.")
        for key, value in values.items():
            name = f"{prefix}{key}"
            value = value.full_tensor() if is_shard(value) else value
            if isinstance(value, Mapping):
                self.log(value, f"{name}/")
            elif media.is_media(value):
                if self.media is not None:
                    media.write(self.media, name, self._state.step, value)
            else:
                try:
                    number = float(value.item() if hasattr(value, "item") else value)
                except (TypeError, ValueError, RuntimeError):
                    raise InputError(
                        f"{name} cannot be logged. Give one number, a text, an image or a matplotlib figure."
                    ) from None
                self.add({name: number})

    def add(self, metrics: Mapping[str, float]) -> None:
        if self._step != self._state.step and not self._flushing:
            self.flush()
            self._step = self._state.step
            self._written = {}
        self._pending.update(metrics)

    def current(self) -> dict[str, float]:
        """All that has been logged at this step."""
        return {**self._pending, **self._written} if self._step == self._state.step else {}

    def flush(self) -> None:
        while self._pending:  # `on_log` may log more
            metrics = self._pending
            self._pending = {}
            for name in metrics.keys() & self._written.keys():
                if metrics.pop(name) != self._written[name] and name not in self._repeated:
                    self._repeated.add(name)
                    log.warning(
                        f"{name} was logged twice at step {self._step}. The first value stands.",
                        extra={"kept": True},
                    )
            if metrics:
                self._written.update(metrics)
                record = {"step": self._step, "time": time.time(), "metrics": metrics}
                if self.journal is not None:
                    self.journal.append(record)
                if self.on_record is not None:
                    self._flushing = True  # what the hook logs belongs to this record's step
                    self.on_record(record)
                    self._flushing = False

    def restate(self, metrics: Mapping[str, float]) -> None:
        """Record again what a resume has cut from the journal at this step. Hooks are not told."""
        self.add({})
        if missing := {name: float(value) for name, value in metrics.items() if name not in self._written}:
            self._written.update(missing)
            if self.journal is not None:
                self.journal.append({"step": self._step, "time": time.time(), "metrics": missing})

    def skip_repeated_opening(self) -> None:
        """What `before_fit` logged at the first start is not recorded again at each resume."""
        if (opening := self._opening) is None:
            self._opening = dict(self._pending)
        else:
            self._pending = {
                name: value for name, value in self._pending.items() if opening.get(name) != value
            }

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "written": self._written, "opening": self._opening}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step = state["step"]
        self._written = state["written"]
        self._opening = state["opening"]
        self._pending = {}
