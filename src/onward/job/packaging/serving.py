"""What `mlflow.pyfunc.load_model` gives. Models in users' stores import `Model` from here, so it never moves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.errors import InputError
from onward.job import imports, loading
from onward.job.trained import LOGGED_CODE
from onward.recipes import generation
from onward.runs.checkpoints import Checkpoint


class Model:
    """Owns the model, on the CPU, and its tokenizer if it has one."""

    def __init__(self, folder: Path) -> None:
        checkpoint = Checkpoint.open(folder.resolve())
        code = checkpoint.path / LOGGED_CODE
        self._code = imports.Code([str(code)] if code.is_dir() else [])
        with self._code.active():
            self._model = loading.load_model(checkpoint)
        self._context = loading.saved_info(checkpoint).get("context")
        self.tokenizer = loading.saved_tokenizer(checkpoint)
        self._encode = generation.prompt_encoder(self.tokenizer)

    def get_raw_model(self) -> nn.Module:
        return self._model

    @torch.no_grad()
    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """An array, or a dict of the model's arguments, gives its output. Texts give a list of what follows each."""
        with self._code.active():
            return self._predict(data.to_numpy() if hasattr(data, "to_numpy") else data, params)

    def _predict(self, data: Any, params: Mapping[str, Any] | None) -> Any:
        if self.tokenizer is not None and (prompts := _prompts(data)) is not None:
            return [self._write(prompt, params or {}) for prompt in prompts]
        if isinstance(data, Mapping):
            return _arrays(self._model(**{name: self._tensor(each) for name, each in data.items()}))
        return _arrays(self._model(self._tensor(data)))

    def _write(self, prompt: Any, params: Mapping[str, Any]) -> str:
        options = {name: params[name] for name in ("tokens", "temperature") if name in params}
        ids = generation.complete(
            self._model, self.tokenizer, self._encode(prompt), context=self._context, **options
        )
        return str(self.tokenizer.decode(ids))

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


def _prompts(data: Any) -> list[Any] | None:
    """Texts, or chats as lists of messages. None for numbers."""
    if isinstance(data, Mapping) and "messages" in data:
        return [list(data["messages"])]
    items = np.asarray(data, dtype=object).ravel().tolist() if not isinstance(data, Mapping) else []
    if items and all(isinstance(each, str) for each in items):
        return items
    if items and all(isinstance(each, Mapping) for each in items):
        return [items] if isinstance(data[0], Mapping) else [list(each) for each in data]
    return (
        items
        if items and all(isinstance(each, list) and isinstance(each[0], Mapping) for each in items)
        else None
    )


def _arrays(output: Any) -> Any:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        return {name: _arrays(each) for name, each in output.items()}
    if isinstance(output, tuple | list):
        return [_arrays(each) for each in output]
    if not isinstance(output, torch.Tensor):
        return output
    return (output.float() if output.dtype == torch.bfloat16 else output).numpy()
