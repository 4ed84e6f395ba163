"""Gathers what is logged into the journal's records, one value for each name and step, and into `media/`."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from onward.errors import InputError
from onward.metrics.progress import State
from onward.parallel.mesh import is_shard
from onward.run import files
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
            elif _is_media(value):
                if self.media is not None:
                    _write_media(self.media, name, self._state.step, value)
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

    def flush(self, *, promised: bool = True) -> None:
        """What is `promised` must be the same whenever this step is done."""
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
                    self.journal.append(record, checked=promised)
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


def _is_media(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim in (2, 3) and max(value.shape) > 1
    return isinstance(value, str) or hasattr(value, "getbands") or _figure(value) is not None


def _figure(value: Any) -> Any:
    """A matplotlib figure, also from its axes, which seaborn and pandas return."""
    return next((each for each in (value, getattr(value, "figure", None)) if hasattr(each, "savefig")), None)


def _write_media(folder: Path, name: str, step: int, value: Any) -> None:
    parts = [
        quote(part, safe=" ") if re.match(r"\w", part) else f"_{quote(part, safe=' ')}"
        for part in name.split("/")
    ]
    path = folder.joinpath(*parts, f"step_{step:08d}.{'txt' if isinstance(value, str) else 'png'}")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, lambda draft: _save(name, value, draft), durable=False)


def _save(name: str, value: Any, path: Path) -> None:
    if isinstance(value, str):
        path.write_text(value, encoding="utf-8", errors="backslashreplace")
    elif (figure := _figure(value)) is not None:
        figure.savefig(path, format="png")
    else:
        (value if hasattr(value, "getbands") else _image(name, value)).save(path, format="PNG")


def _image(name: str, value: Any) -> Any:
    """Floats run from 0 to 1, and integers to 255. Channels may come first or last."""
    from PIL import Image

    pixels = torch.as_tensor(value).detach().cpu()
    if (
        pixels.ndim == 3
        and pixels.shape[0] in (1, 3, 4)
        and (isinstance(value, torch.Tensor) or pixels.shape[2] > 4)
    ):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        raise InputError(f"{name} has the shape {tuple(value.shape)}. Log an image with 1, 3 or 4 channels.")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    pixels = pixels.squeeze(2) if pixels.ndim == 3 else pixels
    return Image.fromarray(pixels.clamp(0, 255).to(torch.uint8).numpy())
