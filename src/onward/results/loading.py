"""A checkpoint's model, tokenizer and data, built again from its config as they were in training. Needs no run."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from onward.backend import seeds
from onward.backend.device import HALVES, Device
from onward.checkpoint import huggingface
from onward.checkpoint.model_state import ModelState
from onward.checkpoint.reader import CheckpointReader, data_seed_of, tokenizer_of
from onward.config import fields, resolvers, targets
from onward.config.schema import Settings
from onward.data.dataset import Data
from onward.data.info import has_changed
from onward.errors import InputError
from onward.model import precision, structure
from onward.model.buffers import Buffers
from onward.recipes import generation, tokenizers
from onward.recipes.checks import hf_extra
from onward.run import upgrade
from onward.run.checkpoints import Checkpoint
from onward.train import from_config

BASE_CONFIG = "config.json"  # of `model=causal_lm`, in a folder that must do without the base's own
_CPU = torch.device("cpu")


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: None if nn.parameter.is_lazy(each) else getattr(each, "shape", None)
        for key, each in weights.items()
    }


class SavedJob:
    """Owns what has been read of one checkpoint. Whatever builds needs the job's modules to be importable."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.reader = CheckpointReader(checkpoint)
        with self.reader:
            self.info = self.reader.info()  # what the checkpoint has of the data's

    def weights(self, ema: bool | None = None) -> Mapping[str, Any]:
        """Those that were scored. `ema` is the flag: false gives those that were trained. Read them inside `reader`."""
        if ema is not None and upgrade.is_logged_model(self.checkpoint):
            raise InputError(
                f"{self.checkpoint.path} is a logged model, which has only the weights that were scored, averaged "
                f"or not. Leave out {'--ema' if ema else '--no-ema'}, or name the run."
            )
        if ema is False:
            return self.reader.weights()
        scored = self.reader.scored_weights()
        if ema and not self.reader.has_average():
            raise InputError(
                f"{self.checkpoint.path} has no averaged weights. Leave out --ema, or train with hooks=[ema]."
            )
        return scored

    def load_model(self, ema: bool | None = None) -> nn.Module:
        """On the CPU and in eval mode, with the `weights` that `ema` chooses."""
        with self.reader, seeds.preserved(_CPU):
            state = self.reader.model_state(self.weights(ema))
            model = self.build_model()
            self._complete(model, state["weights"])
            for name, (saved, built) in structure.changed_dtypes(model, state["dtypes"]).items():
                weight = structure.weights(model)[name]
                if saved.itemsize > built.itemsize and weight.is_floating_point():  # widened for training
                    weight.data = weight.data.to(saved)
            ModelState(model, Buffers(model), _CPU, rebuilt=False).load_state_dict(state)
        return model.eval()

    def _complete(self, model: nn.Module, weights: Mapping[str, Any]) -> None:
        """A task may make layers as it sets the model up. A logged model lacks the code of a user's task."""
        target = str((self._config.get("task") or {}).get("_target_"))
        set_up = target.startswith("onward.") and getattr(targets.locate(target, "task"), "set_up", None)
        if set_up and _shapes(structure.weights(model)) != _shapes(weights):
            has_data = self._config.get("data") and not upgrade.is_logged_model(self.checkpoint)
            set_up(model, self.build_data(resolvers.resolve(self._config)) if has_data else None)

    def load_for(self, device: Device, ema: bool | None = None) -> nn.Module:
        """On `device`, and ready for its autocast."""
        model = self.load_model(ema)
        if device.precision in HALVES:
            precision.match_norms(model, widened=False)
        structure.settle_kernels(model.to(device.torch))
        return model

    @cached_property
    def settings(self) -> Settings:
        """Only those that bear on the model, since others may name variables that are not set here."""
        keys = self._config.keys() & {"seed", "precision"}
        return fields.fill(Settings, {key: resolvers.resolve(self._config, key) for key in keys})

    def build_model(self) -> nn.Module:
        """As it was before training."""
        settings = self.settings
        info = {**huggingface.model_info(self.checkpoint), **self.model_info}
        model: nn.Module = from_config.build_model({"model": self._model_node}, settings.seed, info)
        if settings.precision == "fp64":
            precision.to_float64(model)
        return model

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = self.checkpoint.config()
        if "model" not in config:
            raise InputError(
                f"{self.checkpoint.path} was made by a script, which alone can build its model. "
                "There, call model.load_state_dict(onward.Run(RUN).weights())."
            )
        return config

    @cached_property
    def _model_node(self) -> dict[str, Any]:
        """It is resolved by itself, since the rest of the config may name variables that are not set here."""
        node: dict[str, Any] = resolvers.resolve(self._config, "model")
        if BASE_CONFIG in self.checkpoint.files:
            node["name"] = str(self.checkpoint.path / BASE_CONFIG)
        return node

    @cached_property
    def model_info(self) -> Mapping[str, Any]:
        """The data's `info`, at least as far as the model asks for it. The data is built only if some is not saved."""
        node = self._model_node
        takes = targets.parameters(from_config.target_of({"model": node}, "model"))
        unset = {name: each for name, each in takes.items() if node.get(name) is None}
        if (names := self.reader.get("info", "names")) is not None:
            wanted = unset.keys() & names
        else:
            required = {name for name, each in unset.items() if each.default is each.empty}
            wanted = {name for name in required - node.keys() if not targets.is_variadic(unset[name])}
        info = dict(self.info) if self.reader.has("info") else self._guess_info()
        if info is not None and "tokenizer" in unset and self.tokenizer is not None:
            info["tokenizer"] = self.tokenizer
        if info is not None and wanted <= info.keys():
            return info
        with seeds.preserved(_CPU):
            data = self.build_data({"data": resolvers.resolve(self._config, "data"), "model": node})
        return {**data.info, **self.info}

    def _guess_info(self) -> dict[str, Any] | None:
        """For a checkpoint that has none. That of a language recipe follows from its tokenizer and config."""
        if not upgrade.has_recipe_data(self.checkpoint) or self.tokenizer is None:
            return None
        context = resolvers.resolve(self._config, "data").get("context")
        return {"vocab_size": len(self.tokenizer), "context": context}

    def build_data(self, config: Mapping[str, Any]) -> Data:
        """With the checkpoint's seed, tokenizer and class names. `config` is resolved."""
        seed = fields.fill(Settings, {"data_seed": config.get("data_seed")}).data_seed
        origin = from_config.Origin(
            seed=data_seed_of(self.checkpoint) or 0 if seed is None else seed,
            tokenizer=self.tokenizer_json,
            class_names=self.info.get("class_names"),
        )
        data = from_config.build_data(config, origin)
        takes = targets.parameters(from_config.target_of(config, "model"))
        with self.reader:
            unstored = self.reader.get("info", "digests", {})
        for name in unstored.keys() & takes.keys() & data.info.keys():
            if config["model"].get(name) is None and has_changed(data.info[name], unstored[name]):
                raise InputError(
                    f"The data's {name} is not what the model was trained with, and no checkpoint can hold it. "
                    "Put the training data back as it was."
                )
        return data

    @cached_property
    def tokenizer(self) -> Any:
        """None also for a user's own format, which only their code can read."""
        try:
            return tokenizers.from_json(self.tokenizer_json or "")
        except InputError:
            return None

    @cached_property
    def tokenizer_json(self) -> str | None:
        """Unless its `info` has `"chat": False`, the data counts as chats if the model is a chat model."""
        text = tokenizer_of(self.checkpoint)
        is_plain_text = self.info.get("chat") is False or upgrade.has_recipe_data(self.checkpoint)
        if text is None or "chat_template" not in text or is_plain_text:
            return text
        with suppress(InputError):  # a format of their own
            tokenizer = tokenizers.from_json(text)
            if isinstance(tokenizer, tokenizers.Pretrained) and generation.ends_turns(
                tokenizer, self.generation
            ):
                tokenizer.chat = True
                return tokenizer.to_json()
        return text

    @cached_property
    def generation(self) -> Any:
        """The generation config of a model of transformers, or None."""
        about = huggingface.description(self.checkpoint)
        saved = about and about["generation"]
        return saved and hf_extra("transformers").GenerationConfig(**saved)
