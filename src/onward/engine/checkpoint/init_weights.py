"""Weights from outside the run: `init.path`."""

import logging
import pickle
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import nn

from onward.engine.checkpoint import layout
from onward.engine.checkpoint.reader import CheckpointReader, LazyWeights, tokenizer_of
from onward.engine.checkpoint.tables import Table
from onward.engine.model import structure
from onward.engine.model.state import load_weights
from onward.errors import InputError
from onward.runs.checkpoints import WEIGHTS_TREE, Checkpoint, DamagedError, frozen_file, is_checkpoint
from onward.runs.directory import Run
from onward.tokenizer_json import same_vocabulary

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """What `init.path` holds."""

    weights: Mapping[str, Any]
    tokenizer: str | None = None
    unscored: Checkpoint | None = None  # the checkpoint, if its score is that of averaged weights


@contextmanager
def open_source(given: str, like: Mapping[str, Any] | None = None) -> Iterator[Source]:
    """Where `like` has a shard, a checkpoint gives only this rank's rows."""
    with ExitStack() as files:
        yield _open(given, like, files)


def _open(given: str, like: Mapping[str, Any] | None, files: ExitStack) -> Source:
    def of_checkpoint(checkpoint: Checkpoint) -> Source:
        reader = files.enter_context(closing(CheckpointReader(checkpoint)))
        return Source(
            reader.weights(like), tokenizer_of(checkpoint), checkpoint if reader.has_average() else None
        )

    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"init.path={given} does not exist. Name a run, a checkpoint or a weights file.")
    try:
        if Run(path).exists():
            return of_checkpoint(Run.open(path).checkpoints.choose("latest"))
        if (path / "manifest.json").exists() or ((path / WEIGHTS_TREE).exists() and is_checkpoint(path)):
            return of_checkpoint(Checkpoint.open(path.resolve()))
        if (path / "config.yaml").exists() and (path / layout.model_file(0, False)).exists():
            path /= layout.model_file(0, False)  # the weights of a checkpoint, as MLflow keeps them
        if path.is_dir():
            raise InputError(
                f"init.path={given} is neither a run nor a checkpoint. Name one, or a weights file."
            )
        if path.suffix.lower() == ".safetensors":
            index = path.with_name(layout.index_file(path.name))
            table = Table(
                path, index if index.exists() else None, partial(frozen_file, path.resolve().parent)
            )
            file = files.enter_context(closing(table))
            keys = file.names()
            for key in keys:  # opens every file now, while a fault can be told in a line
                file.shape(key)
            beside = path.with_name("tokenizer.json")
            in_checkpoint = path.with_name("manifest.json").exists() and beside.exists()
            tokenizer = beside.read_bytes().decode() if in_checkpoint else file.metadata().get("tokenizer")
            return Source(LazyWeights(keys, file.tensor), tokenizer, _unscored_around(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
    except DamagedError as error:
        raise InputError(f"init.path: {error}. Name another checkpoint.") from None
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


def _unscored_around(file: Path) -> Checkpoint | None:
    """The checkpoint whose own weights file this is, if its score is that of averaged weights."""
    try:
        checkpoint = Checkpoint.read(file.parent.resolve())
        checkpoint.verify([layout.tree_file(0)])
    except (DamagedError, InputError, AttributeError):  # the file alone is enough, whatever lies beside it
        return None
    with closing(CheckpointReader(checkpoint)) as reader:
        return checkpoint if reader.has_average() else None


def initialise(model: nn.Module, path: str, strict: bool, tokenizer: str | None) -> None:
    with open_source(path, structure.weights(model)) as source:
        report = load_weights(model, source.weights)
    if not report.loaded:
        raise InputError(
            f"Nothing in init.path={path} fits the model ({report.problems()}). Name its own weights."
        )
    other_vocabulary = source.tokenizer and tokenizer and not same_vocabulary(source.tokenizer, tokenizer)
    if other_vocabulary and not report.reshaped:
        raise InputError(
            f"init.path={path} was trained with another vocabulary, so its embeddings would stand for the wrong "
            "tokens. Use its tokenizer, or weights without the embeddings."
        )
    if problems := report.problems():
        cause = "has another vocabulary" if other_vocabulary else "does not fit the model"
        if strict:
            raise InputError(
                f"init.path={path} {cause} ({problems}). Set init.strict=false to load the rest."
            )
        log.warning(f"init.path={path} {cause}, so some weights were not loaded ({problems}).")
    log.info(f"Loaded {len(report.loaded)} tensors from {path}.")
    if source.unscored:
        folder = source.unscored.path
        run = folder.parents[1] if folder.parent.name == "checkpoints" else "RUN"
        log.warning(
            f"These are the trained weights of step {source.unscored.step}, and its score is that of the averaged "
            f"ones. For those, give init.path the file from: onward export {shlex.quote(str(run))} ema.safetensors "
            f"--ema --checkpoint {source.unscored.step}"
        )
