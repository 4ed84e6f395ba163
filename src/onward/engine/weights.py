"""Weights from outside the run: `init.path`, and the loading of any weights into a model."""

import logging
import pickle
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from onward.engine import modules
from onward.engine.stored import Stored
from onward.errors import InputError, abridge
from onward.runs.checkpoints import Checkpoint, DamagedError
from onward.runs.directory import Run

log = logging.getLogger(__name__)


class Source(NamedTuple):
    keys: Collection[str]
    read: Callable[[str, Any], Any]  # (key, the tensor that it is for)
    tokenizer: str | None = None


def of_checkpoint(stored: Stored) -> Source:
    return Source(stored.tree()["model"], stored.weight, stored.tokenizer())


def open_source(given: str) -> Source:
    """What `init.path` names."""
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"init.path={given} does not exist. Name a run, a checkpoint or a weights file.")
    try:
        if Run(path).exists():
            return of_checkpoint(Stored(Run.open(path).checkpoints.choose("latest")))
        if (path / "manifest.json").exists():
            checkpoint = Checkpoint.read(path.resolve())
            checkpoint.verify()
            return of_checkpoint(Stored(checkpoint))
        if path.is_dir():
            raise InputError(
                f"init.path={given} is neither a run nor a checkpoint. Name one, or a weights file."
            )
        if path.suffix.lower() == ".safetensors":
            file = safe_open(path, "pt")
            beside = path.with_name("tokenizer.json")
            in_checkpoint = path.with_name("manifest.json").exists() and beside.exists()
            tokenizer = (
                beside.read_bytes().decode() if in_checkpoint else (file.metadata() or {}).get("tokenizer")
            )
            return Source(file.keys(), lambda key, _: file.get_tensor(key), tokenizer)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except DamagedError as error:
        raise InputError(f"init.path: {error}. Name another checkpoint.") from None
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError):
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
    return Source([key for key in content if isinstance(key, str)], lambda key, _: content[key])


class Report(NamedTuple):
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]

    def problems(self) -> str:
        lists = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": self.reshaped}
        return "; ".join(f"{kind}: {abridge(keys, 20)}" for kind, keys in lists.items() if keys)


def load(model: nn.Module, source: Source) -> Report:
    """Load whatever fits, one tensor at a time, and say what did not."""
    live, report = modules.weights(model), Report([], [], [], [])
    real_names = {modules.plain(name): name for name in model.state_dict(keep_vars=True)}
    in_place = {
        id(tensor) for tensor in (*model.parameters(), *model.buffers()) if tensor.layout is torch.strided
    }
    for key in source.keys:
        name = modules.plain(key)
        name = name if name in live else re.sub(r"^(module\.)+", "", name)
        if name not in live:
            report.unexpected.append(key)
            continue
        target, value = live[name], source.read(key, live[name])
        if id(target) not in in_place:  # extra state, a sparse tensor, or a value that the module computes
            model.load_state_dict({real_names[name]: value}, strict=False)
        elif getattr(value, "shape", None) == target.shape:
            modules.assign(target, value)
        else:
            report.reshaped.append(f"{name} ({list(getattr(value, 'shape', ()))}, not {list(target.shape)})")
            live[name] = None
            continue
        report.loaded.append(name)
    # A tied weight needs to be there under only one of its names.
    filled = {id(live[name]) for name in report.loaded} | {id(None)}
    report.missing.extend(name for name, tensor in live.items() if id(tensor) not in filled)
    return report


def initialise(model: nn.Module, path: str, strict: bool, tokenizer: str | None) -> None:
    source = open_source(path)
    report = load(model, source)
    if not report.loaded:
        raise InputError(
            f"Nothing in init.path={path} fits the model ({report.problems()}). Name its own weights."
        )
    other_vocabulary = None not in (source.tokenizer, tokenizer) and source.tokenizer != tokenizer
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
