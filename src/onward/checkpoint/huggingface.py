"""What a checkpoint keeps of a Hugging Face model, so that an export needs neither its code nor its base."""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from onward.backend.tensors import plain_key
from onward.checkpoint import layout
from onward.run.checkpoints import Checkpoint

_MODEL = "transformers.modeling_utils", "PreTrainedModel"
_WRAPPER = "peft.peft_model", "PeftModel"


def describe(model: nn.Module) -> str | None:
    """As JSON. None unless `model` is, or holds exactly one, model of transformers, with or without peft."""
    found = list(_outermost(model, "")) if _MODEL[0] in sys.modules else []
    if len(found) != 1:
        return None
    prefix, outer = found[0]
    wrapped = _is(outer, *_WRAPPER)
    base = outer.get_base_model() if wrapped else outer
    if not _is(base, *_MODEL):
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
        "started_from": getattr(base, "started_from", None),
        "wrapped": wrapped,
        "adapters": {key: config.to_dict() for key, config in adapters.items()},
        "active": list(tuned[0].active_adapters) if tuned else list(adapters)[:1],
    }
    return json.dumps(content, default=_plain, skipkeys=True)


def description(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What `describe` gave, if anything."""
    text = checkpoint.text(layout.HUGGINGFACE)
    return None if text is None else dict(json.loads(text))


def new_token_ids(checkpoint: Checkpoint) -> list[int] | None:
    """The rows of the embeddings that its adapter trains, which decide the model's keys. None without an adapter."""
    about = description(checkpoint)
    adapter: Any = about and about["adapters"].get("default")
    ids = adapter and (adapter.get("trainable_token_indices") or [])
    return next(iter(ids.values())) if isinstance(ids, dict) else ids


def model_info(checkpoint: Checkpoint) -> dict[str, Any]:
    """What builds the checkpoint's model again. One that began as another run's result does without that run."""
    about = description(checkpoint) or {}
    saved = {"saved_base": about} if about.get("started_from") is not None else {}
    return {"new_token_ids": new_token_ids(checkpoint), **saved}


def _is(module: nn.Module, library: str, name: str) -> bool:
    """Without importing the library, which takes seconds."""
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def _outermost(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if _is(module, *_MODEL) or _is(module, *_WRAPPER):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{prefix}{name}.")


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
