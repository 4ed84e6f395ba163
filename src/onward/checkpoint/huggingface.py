"""What a checkpoint keeps of a Hugging Face model, so that an export needs neither its code nor its base."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from onward.backend.tensors import plain_key
from onward.run import disk
from onward.run.checkpoints import Checkpoint

FILE = "huggingface.json"


def describe(model: nn.Module) -> str | None:
    """As JSON. None unless `model` is, or holds exactly one, model of transformers, with or without peft."""
    found = list(_outermost(model, "")) if "transformers.modeling_utils" in sys.modules else []
    if len(found) != 1:
        return None
    prefix, outer = found[0]
    wrapped = _is(outer, "peft.peft_model", "PeftModel")
    base = outer.get_base_model() if wrapped else outer
    if not _is(base, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    adapters = getattr(outer, "peft_config", {})
    tuned = [each for each in base.modules() if _is(each, "peft.tuners.tuners_utils", "BaseTunerLayer")]
    generation = getattr(base, "generation_config", None)
    name = str(base.name_or_path or "")
    classes = [kind for kind in type(base).__mro__ if not kind.__module__.startswith("torch.")]  # as FSDP's
    content = {
        "prefix": plain_key(prefix),
        "classes": [f"{kind.__module__}:{kind.__qualname__}" for kind in classes],
        "own_forward": not type(base).forward.__module__.startswith("transformers."),
        "config": base.config.to_dict(),
        "generation": generation.to_diff_dict() if generation else None,
        "name": os.path.abspath(name) if os.path.exists(name) else name,
        "given_name": name,
        "published": _published(base),
        "wrapped": wrapped,
        "adapters": {key: config.to_dict() for key, config in adapters.items()},
        "active": list(tuned[0].active_adapters) if tuned else list(adapters)[:1],
    }
    return json.dumps(content, default=_plain, skipkeys=True)


def new_token_ids(checkpoint: Checkpoint) -> list[int] | None:
    """The rows of the embeddings that its adapter trains, which decide the model's keys. None without an adapter."""
    if FILE not in checkpoint.files:
        return None
    checkpoint.verify([FILE])
    adapter = json.loads(disk.read_bytes(checkpoint.path / FILE))["adapters"].get("default")
    ids = adapter and (adapter.get("trainable_token_indices") or [])
    return next(iter(ids.values())) if isinstance(ids, dict) else ids


def _is(module: nn.Module, library: str, name: str) -> bool:
    """Without importing the library, which takes seconds."""
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def _outermost(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if _is(module, "transformers.modeling_utils", "PreTrainedModel") or _is(
        module, "peft.peft_model", "PeftModel"
    ):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{prefix}{name}.")


def _published(base: Any) -> dict[str, Any]:
    """The base's own type, which loading it in another overwrites in its config."""
    config = {}
    if base.name_or_path:
        with suppress(OSError, ValueError):  # it was made in memory, and the name is only a name
            config, _ = type(base.config).get_config_dict(base.name_or_path, local_files_only=True)
    return {"dtype": config.get("dtype") or config.get("torch_dtype")}


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
