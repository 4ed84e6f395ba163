"""A checkpoint's model and data, built again from its config as they were in training. Needs no run."""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import torch
from torch import nn

from onward.backend import seeds
from onward.checkpoint import huggingface, layout
from onward.checkpoint.model_state import ModelState
from onward.checkpoint.reader import CheckpointReader, data_seed_of, tokenizer_of
from onward.config import fields, options, resolvers
from onward.config.schema import Settings
from onward.data.dataset import Data
from onward.data.info import has_changed
from onward.errors import InputError
from onward.model import precision, structure
from onward.model.buffers import Buffers
from onward.recipes import generation, tokenizers
from onward.recipes.checks import hf_extra
from onward.run import disk, upgrade
from onward.run.checkpoints import Checkpoint
from onward.train import from_config

BASE_CONFIG = "config.json"  # of `model=causal_lm`, in a folder that must do without the base's own
_CPU = torch.device("cpu")


def load_model(checkpoint: Checkpoint, info: Mapping[str, Any] | None = None) -> nn.Module:
    """On the CPU and in eval mode. The model's module must be importable. `info` is `data_info`, if at hand."""
    config, settings = _config(checkpoint)
    with seeds.preserved(_CPU), closing(CheckpointReader(checkpoint)) as reader:
        info = data_info(checkpoint) if info is None else info
        info = {"new_token_ids": huggingface.new_token_ids(checkpoint), **info}
        model: nn.Module = from_config.build_model(config, settings.seed, info)
        if settings.precision == "fp64":
            precision.to_float64(model)
        dtypes = reader.state("model", "dtypes")
        for name, (saved, built) in structure.changed_dtypes(model, dtypes).items():
            weight = structure.weights(model)[name]
            if saved.itemsize > built.itemsize and weight.is_floating_point():  # widened for training
                weight.data = weight.data.to(saved)
        scored = reader.scored_weights()
        state: dict[str, Any] = {"weights": scored, "dtypes": dtypes}
        state.update({key: reader.read(key) for key in ("buffers", "attributes") if reader.holds(key)})
        state["buffers"] = {key: scored.get(key, own) for key, own in state["buffers"].items()}
        ModelState(model, Buffers(model), _CPU, rebuilt=False).load_state_dict(state)
    return model.eval()


def saved_info(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the checkpoint has of the data's `info`."""
    with closing(CheckpointReader(checkpoint)) as reader:
        held = [path for path in ("loop/info", "loop/info_tables") if reader.holds(path)]
        return {name: value for path in held for name, value in reader.read(path).items()}


def build_data(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Data:
    """With the checkpoint's seed, tokenizer and class names. `config` is resolved."""
    seed = fields.fill(Settings, {"data_seed": config.get("data_seed")}).data_seed
    seed = data_seed_of(checkpoint) or 0 if seed is None else seed
    names = saved_info(checkpoint).get("class_names")
    origin = from_config.Origin(seed, saved_tokenizer_json(checkpoint), names)
    data = from_config.build_data(config, origin._replace(earlier_paths=upgrade.earlier_paths(checkpoint)))
    takes = options.parameters(from_config.target_of(config, "model"))
    with closing(CheckpointReader(checkpoint)) as reader:
        unstored = reader.read("loop/info_digests") if reader.holds("loop/info_digests") else {}
    for name in unstored.keys() & takes.keys() & data.info.keys():
        if config["model"].get(name) is None and has_changed(data.info[name], unstored[name]):
            raise InputError(
                f"The data's {name} is not what the model was trained with, and no checkpoint can hold it. "
                "Put the training data back as it was."
            )
    return data


def data_info(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The data's `info`, as far as the model asks for it. The data is built only if the checkpoint lacks some."""
    config, _ = _config(checkpoint)
    takes = options.parameters(from_config.target_of(config, "model"))
    unset = {name: each for name, each in takes.items() if config["model"].get(name) is None}
    tokenizer = tokenizer_of(checkpoint)
    with closing(CheckpointReader(checkpoint)) as reader:
        info = saved_info(checkpoint) if reader.holds("loop/info") else _guess_info(config, tokenizer)
        if reader.holds("loop/info_names"):
            wanted = unset.keys() & reader.read("loop/info_names")
        else:
            required = {name for name, each in unset.items() if each.default is each.empty}
            wanted = {
                name for name in required - config["model"].keys() if not options.is_variadic(unset[name])
            }
    if info is not None and "tokenizer" in unset and (saved := saved_tokenizer(checkpoint)) is not None:
        info["tokenizer"] = saved
    if info is not None and wanted <= info.keys():
        return info
    with seeds.preserved(_CPU):
        data = build_data(checkpoint, {"data": resolvers.resolve(config, "data"), "model": config["model"]})
    return {**data.info, **saved_info(checkpoint)}


def saved_tokenizer(checkpoint: Checkpoint) -> Any:
    """None also for a user's own format, which only their code can read."""
    try:
        return tokenizers.from_json(saved_tokenizer_json(checkpoint) or "")
    except InputError:
        return None


def saved_tokenizer_json(checkpoint: Checkpoint) -> str | None:
    """A user's own data does not say whether it was chats. It counts as such if the model is a chat model."""
    text = tokenizer_of(checkpoint)
    data = disk.read_yaml(checkpoint.path / "config.yaml").get("data") or {}
    if text is None or "chat_template" not in text or str(data.get("_target_")).startswith("onward.recipes."):
        return text
    with suppress(InputError):  # a format of their own
        tokenizer = tokenizers.from_json(text)
        if isinstance(tokenizer, tokenizers.Pretrained) and generation.ends_turns(
            tokenizer, saved_generation(checkpoint)
        ):
            tokenizer.chat = True
            return tokenizer.to_json()
    return text


def saved_generation(checkpoint: Checkpoint) -> Any:
    """The generation config of a model of transformers, or None."""
    if layout.HUGGINGFACE not in checkpoint.files:
        return None
    saved = json.loads(disk.read_bytes(checkpoint.path / layout.HUGGINGFACE))["generation"]
    return saved and hf_extra("transformers").GenerationConfig(**saved)


def _guess_info(config: Mapping[str, Any], tokenizer: str | None) -> dict[str, Any] | None:
    """For a folder of weights alone. That of a built-in language recipe follows from its tokenizer and config."""
    data = resolvers.resolve(config, "data")
    if tokenizer is None or not str(data.get("_target_")).startswith("onward.recipes."):
        return None
    return {"vocab_size": len(tokenizers.from_json(tokenizer)), "context": data.get("context")}


def _config(checkpoint: Checkpoint) -> tuple[dict[str, Any], Settings]:
    """Only what builds the model is resolved, since the rest may name variables that are not set here."""
    stored = disk.read_yaml(checkpoint.path / "config.yaml")
    if "model" not in stored:
        raise InputError(
            f"{checkpoint.path} was made by a script, which alone can build its model. "
            "There, call model.load_state_dict(onward.Run(RUN).weights())."
        )
    given = {key: resolvers.resolve(stored, key) for key in ("seed", "precision") if key in stored}
    model = resolvers.resolve(stored, "model")
    if BASE_CONFIG in checkpoint.files:
        model["name"] = str(checkpoint.path / BASE_CONFIG)
    return {**stored, "model": model}, fields.fill(Settings, given)
