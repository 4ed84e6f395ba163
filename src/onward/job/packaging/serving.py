"""What `mlflow.pyfunc.load_model` gives. Models in users' stores import `Model` from here, so it never moves."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.backend.device import HALVES, Device
from onward.errors import InputError
from onward.recipes import decoding, generation, labelled_text, prompts, tokenizers
from onward.results import imports
from onward.results.checkpoint_source import LOGGED_CODE
from onward.results.loading import SavedJob
from onward.run.checkpoints import Checkpoint
from onward.train.steps.predict import PROMPTS


class Model:
    """Owns the model, on the CPU, and its tokenizer if it has one."""

    def __init__(self, folder: Path) -> None:
        job = SavedJob(Checkpoint.open(folder.resolve()))
        code = job.checkpoint.path / LOGGED_CODE
        self._code = imports.Code([str(code)] if code.is_dir() else [])
        self._device = Device(replace(job.settings, device="cpu"))
        with self._code.active():
            self._model = job.load_for(self._device)
        self._context = job.info.get("context")
        self.tokenizer = job.tokenizer
        self._classes = job.info.get("class_names", [])
        self._encoder = (
            tokenizers.as_transformers(self.tokenizer)
            if self._classes and "pad_token_id" in job.info
            else None
        )
        self._prompter = generation.Prompter(self.tokenizer)
        if decoding.can_generate(self._model) and job.generation:
            self._model.generation_config = job.generation  # it was built from the base's config.json alone

    def get_raw_model(self) -> nn.Module:
        return self._model

    @torch.no_grad()
    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """An array, or a dict of the model's arguments, gives its output. Texts give what follows, or a class."""
        with self._code.active(), self._device.autocast(), generation.as_served(self._model):
            if self.tokenizer is not None and (records := _records(data)) is not None:
                return (
                    self._write(records, params or {}) if self._encoder is None else self._classify(records)
                )
            return self._compute(data.to_numpy() if hasattr(data, "to_numpy") else data)

    def _compute(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return _arrays(self._model(**{name: self._tensor(each) for name, each in data.items()}))
        return _arrays(self._model(self._tensor(data)))

    def _classify(self, records: list[Any]) -> list[str]:
        texts = [each if isinstance(each, str) else each.get("text") for each in records]
        if not all(isinstance(text, str) for text in texts):
            raise InputError('This model classifies texts. Give it a list of them, or records with a "text".')
        names = []
        for start in range(0, len(texts), PROMPTS):
            inputs = labelled_text.encode(self._encoder, texts[start : start + PROMPTS])
            names += [self._classes[each] for each in self._model(**inputs).logits.argmax(1).tolist()]
        return names

    def _write(self, records: list[Any], params: Mapping[str, Any]) -> list[Any]:
        given = []
        for number, record in enumerate(records, 1):
            place = f"Prompt {number}"
            question = (
                record if isinstance(record, str) else prompts.question(record, place, self._prompter.chat)
            )
            ids, stops, _ = prompt = prompts.Query(question, place).encoded(self._prompter)
            generation.require_fit(self._model, self._context, len(ids), place, chat=stops is not None)
            given.append(prompt)
        options = {name: params[name] for name in ("tokens", "temperature") if name in params}
        drawn = generation.complete_all(
            self._model, self.tokenizer, given, context=self._context, batch_size=PROMPTS, **options
        )
        if params.get("finish_reason"):
            return [{"text": each.text, "finish_reason": each.finish_reason} for each in drawn]
        return [each.text for each in drawn]

    def _tensor(self, data: Any) -> torch.Tensor:
        array = np.asarray(data)
        if array.dtype.kind not in "biufc":
            raise InputError(
                f"This model has no tokenizer, so it cannot read {array.dtype}. Give it numbers."
            )
        tensor = torch.tensor(array)
        # JSON has one kind of number. Only a model that looks ids up has a use for integers.
        has_ids = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in self._model.modules())
        weight = next((each for each in self._model.parameters() if each.is_floating_point()), None)
        real = tensor.is_floating_point() or (tensor.dtype == torch.int64 and not has_ids)
        return tensor.to(weight.dtype) if real and weight is not None else tensor


def _records(data: Any) -> list[Any] | None:
    """Texts, or records as `data=prompts` reads them. None for numbers."""
    if hasattr(data, "columns"):  # a table of pandas, which has NaN where a row lacks a field
        if all(kind.kind in "biufc" for kind in data.dtypes):
            return None
        rows = data.astype(object).where(data.notna(), None)
        alone = len(data.columns) == 1 and data.columns[0] not in prompts.FIELDS
        data = rows.iloc[:, 0] if alone else rows.to_dict("records")
    if isinstance(data, Mapping):
        if (field := next((name for name in prompts.FIELDS if name in data), None)) is None:
            return None
        data = _plain(data)
        if isinstance(data[field], str) or _is_conversation(data[field]):
            return [data]
        columns = {
            name: each if isinstance(each, list) else [each] * len(data[field]) for name, each in data.items()
        }
        if any(len(each) != len(data[field]) for each in columns.values()):
            raise InputError("The columns differ in length. Give a list of records, one for each prompt.")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if getattr(getattr(data, "dtype", None), "kind", "O") in "biufc":
        return None
    data = _plain(data)
    items = [data] if isinstance(data, str) or _is_conversation(data) else data
    if not isinstance(items, list):
        return None
    items = [{"messages": each} if _is_conversation(each) else each for each in items]
    items = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in items]  # a column
    return items if items and all(isinstance(each, str | Mapping) for each in items) else None


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def _plain(value: Any) -> Any:
    """MLflow's server makes an array of every list and text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _arrays(output: Any) -> Any:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        return {name: _arrays(each) for name, each in output.items()}
    if isinstance(output, tuple | list):
        return [_arrays(each) for each in output]
    if not isinstance(output, torch.Tensor):
        return output
    return (output.float() if output.dtype in HALVES.values() else output).numpy()
