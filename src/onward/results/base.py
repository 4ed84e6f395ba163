"""A run's result as the pretrained model of another: what its exported folder would hold, with no folder."""

from pathlib import Path
from typing import Any

import torch

from onward.checkpoint import huggingface, result
from onward.errors import InputError
from onward.results.export import replace_foreign_ids, with_stops
from onward.results.export_model import SavedModel
from onward.results.loading import SavedJob


class Base:
    """Owns one checkpoint of a Hugging Face model. It needs neither the run's code nor the run's own base."""

    def __init__(self, path: Path) -> None:
        self._found = result.finished(path)
        self._job = SavedJob(self._found.checkpoint)
        self.tokenizer = self._job.tokenizer

    def describe(self) -> dict[str, Any]:
        """As `checkpoint.huggingface` does. No weights are read."""
        about = huggingface.description(self._found.checkpoint)
        if about is None or about["own_forward"]:
            raise InputError(
                "it is not a model of transformers. Give its own model, with init.path for the weights"
            )
        return about

    def load(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The description and the scored weights, with any adapter merged in and nothing rounded."""
        about = self.describe()
        reader = self._job.reader
        with (
            reader,
            torch.random.fork_rng(devices=[]),
        ):  # or a new adapter would depend on the old one's draws
            saved = SavedModel(about, self._job.weights(), reader.state("model", "ties"))
        replace_foreign_ids(saved, self.tokenizer)
        model = saved.merged(saved.exact_dtype())
        ends = [*getattr(self.tokenizer, "stops", ()), getattr(self.tokenizer, "end", None)]
        generation = about["generation"] and with_stops(about["generation"], ends)
        about |= {"config": model.config.to_dict(), "generation": generation}
        return {**about, "started_from": self._found.origin() or {}}, model.state_dict()
