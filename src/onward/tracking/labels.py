"""A run's name and description, which the mirror keeps current until someone edits them in the UI."""

import re
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.tracking import names
from onward.tracking.store import Store

NAME = "mlflow.runName"
NOTE = "mlflow.note.content"


class Labels:
    """Owns what the mirror last wrote to one MLflow run."""

    def __init__(self, store: Store, target: MlflowRun) -> None:
        self._store = store
        self._id = target.info.run_id
        self._written = {key: target.data.tags.get(key, "") for key in (NAME, NOTE)}

    def update(self, key: str, text: str, first: str = "") -> None:
        """`first` is what the run was made with."""
        text = names.value(text, 250 if key == NAME else 5000)
        if self._written[key] == text or (stored := self._store.get(self._id)) is None:
            return
        ours = names.hidden(key.rpartition(".")[2])
        now = stored.data.tags.get(key, "")
        if now in ("", first) or names.digest(now) in stored.data.tags.get(ours, ""):
            # Both, so that a kill between the two calls leaves either text recognised.
            self._store.set_tags(self._id, {ours: f"{names.digest(now)} {names.digest(text)}"})
            if key == NAME:
                self._store.rename(self._id, text)
            else:
                self._store.set_tags(self._id, {key: text})
        self._written[key] = text


def as_text(value: Any) -> str:
    """For Markdown."""
    return re.sub(
        r"[^\w ,./=:-]|_|(?<=:)/|(?<=www)\.",
        lambda match: f"&#{ord(match[0])};",
        " ".join(str(value).split()),
    )
