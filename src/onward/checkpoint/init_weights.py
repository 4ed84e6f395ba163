"""Weights from outside the run: `init.path`."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import nn

from onward.checkpoint import layout, lightning, result
from onward.checkpoint.model_state import load_weights
from onward.checkpoint.reader import CheckpointReader, LazyWeights, data_seed_of, tokenizer_of
from onward.checkpoint.tensor_files import Table
from onward.config.schema import InitSettings
from onward.errors import InputError
from onward.model import structure
from onward.run.checkpoints import Checkpoint, DamagedError, frozen_file, is_checkpoint
from onward.tokenizer_json import same_vocabulary

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """What `init.path` holds."""

    weights: Mapping[str, Any]
    tokenizer: str | None = None
    data_seed: int | None = None
    found: result.Result | None = None  # unless it is a file


@contextmanager
def open_source(
    given: str, which: str | int | None = None, like: Mapping[str, Any] | None = None, *, scored: bool = True
) -> Iterator[Source]:
    """`which` is `init.checkpoint`. Where `like` has a shard, a checkpoint gives only this rank's rows."""
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"init.path={given} does not exist. Name a run, a checkpoint or a weights file.")
    if which is None and path.is_dir() and (unfinished := result.describe_unfinished(given)):
        raise InputError(
            f"init.path: {unfinished}. Let it finish, or take what it has so far with init.checkpoint=best or latest."
        )
    with ExitStack() as files:
        try:
            if path.is_dir():
                found = result.find(given, which)
                checkpoint = found.checkpoint
                reader = files.enter_context(CheckpointReader(checkpoint))
                weights = reader.scored_weights(like) if scored else reader.weights(like)
                source = Source(weights, tokenizer_of(checkpoint), data_seed_of(checkpoint), found)
            elif which is None:
                source = _open_file(given, path, files)
            else:
                raise InputError(
                    f"init.path={given} is one file, so it has no checkpoints. Leave out init.checkpoint."
                )
        except DamagedError as error:
            raise InputError(f"init.path: {error}. Name another with init.checkpoint.") from None
        yield source


def _open_file(given: str, path: Path, files: ExitStack) -> Source:
    try:
        if path.suffix.lower() == ".safetensors":
            file = files.enter_context(closing(Table(path, partial(frozen_file, path.resolve().parent))))
            keys = file.names()
            for key in keys:  # opens every file now, while a fault can be told in a line
                file.shape(key)
            about = file.metadata()
            seed = int(about["data_seed"]) if "data_seed" in about else None
            source = Source(LazyWeights(keys, file.tensor), about.get("tokenizer"), seed)
            return _with_origin(source, path.resolve().parent)
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            if (content := lightning.read_weights(path)) is None:
                raise
    except DamagedError:
        raise
    except (SafetensorError, pickle.UnpicklingError, JSONDecodeError, RuntimeError, EOFError, LookupError):
        raise InputError(
            f"init.path={given} is damaged, or holds more than weights, and Onward runs no pickled code. "
            "Save the model's state_dict() alone, as .safetensors or .pt."
        ) from None
    for name in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(name), Mapping):
            content = content[name]
    if not isinstance(content, Mapping):
        raise InputError(
            f"init.path={given} holds a {type(content).__name__}. Save the model's state_dict()."
        )
    return Source({key: value for key, value in content.items() if isinstance(key, str)})


def _with_origin(source: Source, folder: Path) -> Source:
    """A checkpoint's own weights file has its tokenizer and its data's seed beside it."""
    if not (is_checkpoint(folder) and (folder / "manifest.json").exists()):
        return source
    try:
        checkpoint = Checkpoint.read(folder)
        checkpoint.verify([layout.tree_file(0)])
        return source._replace(tokenizer=tokenizer_of(checkpoint), data_seed=data_seed_of(checkpoint))
    except DamagedError as error:  # naming the file is the way to save its weights from such a checkpoint
        log.warning(f"{error}, so its tokenizer and data_seed are not taken over.", extra={"kept": True})
        return source


def _with_new_tokens(weights: Mapping[str, Any], model: Any) -> Mapping[str, Any]:
    """Tokens that a Hugging Face model has gained since `weights` start as the mean of the others."""
    if not hasattr(model, "get_output_embeddings"):
        return weights
    layers = [
        each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None
    ]
    parameters = {id(each) for layer in layers for each in layer.parameters()}
    tables = {key: each for key, each in structure.weights(model).items() if id(each) in parameters}
    # Under LoRA, peft wraps a table to train the new rows apart.
    wrapped = {key: key.replace(".token_adapter.base_layer", "") for key in tables if key not in weights}
    origins = {key: key for key in weights if key not in wrapped.values()}
    origins |= {key: plain for key, plain in wrapped.items() if plain in weights}
    fresh = [key for key in wrapped if ".trainable_tokens_delta." in key]

    def read(key: str) -> Any:
        saved = tables[key].detach() if key in fresh else weights[origins[key]]
        if key not in tables or len(saved) >= len(tables[key]) or saved.shape[1:] != tables[key].shape[1:]:
            return saved
        return torch.cat([saved, saved.mean(0).expand(len(tables[key]) - len(saved), *saved.shape[1:])])

    return LazyWeights(dict.fromkeys([*origins, *fresh]), read)


def initialise(model: nn.Module, init: InitSettings, tokenizer: str | None) -> dict[str, Any] | None:
    """Returns the record's `started_from`, if the weights are a run's."""
    path = str(init.path)
    with open_source(path, init.checkpoint, structure.weights(model)) as source:
        both = [each for each in (source.tokenizer, tokenizer) if each]
        other_vocabulary = len(both) == 2 and not same_vocabulary(*both)
        may_grow = len(both) == 2 and not other_vocabulary
        report = load_weights(model, _with_new_tokens(source.weights, model) if may_grow else source.weights)
    if not report.loaded:
        raise InputError(
            f"Nothing in init.path={path} fits the model ({report.problems()}). Name its own weights."
        )
    if other_vocabulary and not report.reshaped:
        raise InputError(
            f"init.path={path} was trained with another vocabulary, so its embeddings would stand for the wrong "
            "tokens. Use its tokenizer by leaving out data.tokenizer, or weights without the embeddings."
        )
    if problems := report.problems():
        cause = "has another vocabulary" if other_vocabulary else "does not fit the model"
        if init.strict:
            raise InputError(
                f"init.path={path} {cause} ({problems}). Set init.strict=false to load the rest."
            )
        log.warning(
            f"init.path={path} {cause}, so some weights were not loaded ({problems}).", extra={"kept": True}
        )
    log.info(f"Loaded {len(report.loaded)} tensors from {source.found or path}.")
    return source.found.origin() if source.found else None
