"""State as JSON and a table of tensors, so that nothing is ever pickled."""

import json
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from onward.backend import compat
from onward.backend.stateful import stable_repr
from onward.backend.tensors import is_wrapper
from onward.checkpoint.tensor_files import type_name
from onward.errors import InputError
from onward.parallel.mesh import is_shard, is_split_by_rows, local

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES: dict[str, type] = {
    kind.__name__: kind for kind in (int, float, bool, str, list, tuple, dict, set, Counter, deque)
}


class Encoder:
    """Collects `tensors` as it encodes. What JSON lacks becomes an object whose `$` names its kind."""

    def __init__(self, *, share: bool = True, rows: bool = True, sort_keys: bool = False) -> None:
        """Without `rows`, shards are only referred to, since another replica's rank stores the same ones."""
        self._sort_keys = sort_keys
        self.tensors: dict[str, torch.Tensor] = {}
        self._share = share
        self._rows = rows
        self._seen: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}

    def forget(self) -> None:
        """What is encoded from now on refers to no earlier tensor."""
        self._seen = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout is not torch.strided:
                return self._sparse(value, path)
            return self._subclass(value, path) if _needs_its_class(value) else self._tensor(value, path)
        if isinstance(value, torch.dtype):
            return {"$": "dtype", "name": type_name(value)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.names:
            about = {
                "dtype": value.dtype.str,
                "shape": value.shape if isinstance(value, np.ndarray) else None,
            }
            return {"$": "array", **about, "bytes": self.encode(value.tobytes(), path)}
        if isinstance(value, bytes):
            return {
                "$": "bytes",
                "data": self._tensor(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), path),
            }
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$": "float", "text": json.dumps(value)}
        if isinstance(value, PurePath):
            return {"$": "path", "text": str(value)}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            ordered = sorted(value, key=stable_repr) if isinstance(value, set | frozenset) else value
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(ordered)]
            if isinstance(value, deque):
                return {"$": "deque", "items": items, "maxlen": value.maxlen}
            if hasattr(value, "_fields"):
                return {
                    "$": "namedtuple",
                    "name": type(value).__name__,
                    "fields": value._fields,
                    "items": items,
                }
            kinds = [name for name, kind in _SEQUENCES.items() if isinstance(value, kind)]
            return {"$": kinds[0], "items": items} if kinds else items
        raise InputError(
            f"The state at {path} is a {type(value).__name__}, which a checkpoint cannot store. "
            "Let state_dict() return tensors, arrays, numbers and text, in lists and dicts."
        )

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        kind = type(value).__name__
        keys = sorted(value, key=stable_repr) if self._sort_keys else list(value)
        if kind == "dict" and all(type(key) is str and key != "$" for key in keys):
            return {key: self.encode(value[key], f"{path}/{key}") for key in keys}
        items = [
            [
                self.encode(key, f"{path}/key"),
                self.encode(value[key], f"{path}/{key if isinstance(key, str) else stable_repr(key)}"),
            ]
            for key in keys
        ]
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        if getattr(value, "default_factory", None) is not None and factory not in _FACTORIES:
            raise InputError(
                f"The state at {path} is a defaultdict whose function a checkpoint cannot store. "
                "Return it as a dict, and fill it again with update() in load_state_dict."
            )
        return {"$": "mapping", "kind": kind, "factory": factory, "items": items}

    def _subclass(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        """Its class by name, and its attributes, which is what torch would pickle."""
        kind = type(tensor)
        name = f"{kind.__module__}:{kind.__qualname__}"
        if "<locals>" in name or any(getattr(each, "__slots__", ()) for each in kind.__mro__):
            raise InputError(
                f"The state at {path} is a {kind.__name__}, which a checkpoint cannot store. Define that class at "
                "the top of a module, without __slots__, or use a plain tensor."
            )
        node = {"$": "subclass", "class": name, "attributes": self.encode(vars(tensor), path)}
        if not is_wrapper(tensor):
            return {**node, "data": self._tensor(tensor.as_subclass(torch.Tensor), path)}
        about = {
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "dtype": type_name(tensor.dtype),
        }
        return {**node, **about, "place": self._tensor(torch.empty(0, device=tensor.device), path)}

    def _sparse(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        """Its entries as they lie, since adding up repeated ones would change the rounding."""
        tensor = tensor.detach()
        node: dict[str, Any] = {
            "$": "sparse",
            "layout": type_name(tensor.layout),
            "shape": list(tensor.shape),
        }
        if tensor.is_sparse:
            parts = compat.sparse_parts(tensor)
            node["coalesced"] = tensor.is_coalesced()
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        else:
            raise InputError(f"{path} has the layout {tensor.layout}, which cannot be stored. Make it dense.")
        return {**node, "parts": self.encode(parts, path)}

    def _tensor(self, tensor: Any, path: str) -> dict[str, Any]:
        if self._share and id(tensor) in self._seen:
            return self._seen[id(tensor)][1]
        key = path
        while key in self.tensors:
            key += "'"
        node: dict[str, Any] = {"$": "tensor", "key": key, "on_device": not tensor.is_cpu}
        self._seen[id(tensor)] = tensor, node
        if is_shard(tensor) and not is_split_by_rows(tensor):
            tensor = tensor.full_tensor()
        if is_shard(tensor):
            node["sharded"] = True
            if tensor.device_mesh.ndim > 1:
                node["shards"] = tensor.device_mesh.shape[-1]
        elif _is_permuted(tensor):  # kernels round differently on another layout
            node["strides"] = list(tensor.stride())
        tensor = local(tensor)
        if tensor.is_complex():
            node["complex"] = True
            tensor = torch.view_as_real(tensor.resolve_conj())
        if self._rows or "sharded" not in node:
            self.tensors[key] = tensor
        return node


def _needs_its_class(tensor: torch.Tensor) -> bool:
    """A parameter with memory of its own is restored in place, and so keeps its class."""
    if type(tensor) is torch.Tensor or is_shard(tensor):
        return False
    return is_wrapper(tensor) or not isinstance(tensor, torch.nn.Parameter)


def _subclass(node: dict[str, Any], read: Callable[[dict[str, Any], Any], torch.Tensor]) -> torch.Tensor:
    """Nothing is imported and no constructor is called, so a checkpoint cannot run code."""
    module, _, name = node["class"].partition(":")
    kind: Any = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    known = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if "data" in node:
        plain = read(node["data"], None)
        if not known:
            return plain
        tensor: torch.Tensor = plain.as_subclass(kind)
    elif known:
        about = {"dtype": getattr(torch, node["dtype"]), "device": read(node["place"], None).device}
        tensor = compat.make_wrapper(kind, node["shape"], strides=node["strides"], **about)
    else:
        raise InputError(f"The checkpoint holds a {name}. Import {module} where the model is defined.")
    vars(tensor).update(decode(node["attributes"], read))
    return tensor


def _is_permuted(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory without gaps, in another order than that of its dimensions."""
    if tensor.is_contiguous():
        return False
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _sparse(node: dict[str, Any], parts: list[Any]) -> torch.Tensor:
    common: dict[str, Any] = {"size": node["shape"], "check_invariants": False}
    if node["layout"] == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=node["coalesced"], **common)
    return torch.sparse_compressed_tensor(*parts, layout=getattr(torch, node["layout"]), **common)


def decode(node: Any, read: Callable[[dict[str, Any], Any], torch.Tensor], like: Any = None) -> Any:
    """The value that `node` encodes. `read` gets each tensor's node, and what `like` holds in its place.

    In `like`, the key `...` stands for any other, and a tensor for all that lies below it.
    """

    def inner(item: Any, key: Any) -> Any:
        if isinstance(like, Mapping):
            return decode(item, read, like.get(key, like.get(...)))
        if isinstance(like, list | tuple | deque):
            return decode(item, read, like[key] if isinstance(key, int) and key < len(like) else None)
        return decode(item, read, like)

    if isinstance(node, list):
        return [inner(item, index) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    match node.get("$"):
        case None:
            return {key: inner(item, key) for key, item in node.items()}
        case "tensor":
            return read(node, like)
        case "sparse":
            return _sparse(node, decode(node["parts"], read))
        case "subclass":
            return _subclass(node, read)
        case "dtype":
            return getattr(torch, node["name"])
        case "namedtuple":
            return namedtuple(node["name"], node["fields"], rename=True)(*decode(node["items"], read, like))
        case "bytes":
            return read(node["data"], None).numpy().tobytes()
        case "array":
            flat = np.frombuffer(decode(node["bytes"], read), node["dtype"]).copy()
            return flat[0] if node["shape"] is None else flat.reshape(node["shape"])
        case "float":
            return float(node["text"])
        case "path":
            return Path(node["text"])
        case "mapping":
            items = {(key := decode(encoded, read)): inner(item, key) for encoded, item in node["items"]}
            if node["factory"] in _FACTORIES:
                return defaultdict(_FACTORIES[node["factory"]], items)
            return _MAPPINGS.get(node["kind"], dict)(items)
        case "deque":
            return deque(decode(node["items"], read, like), node["maxlen"])
        case kind:
            return _SEQUENCES[kind](decode(node["items"], read, like))
