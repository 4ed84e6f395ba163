"""Reads the weights of a Lightning checkpoint, whose hyperparameters may be any objects, and runs none of its code.

torch's `weights_only` refuses the whole file for one such object. Here no name in the file is ever imported.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

# A storage is named after its type, as torch.HalfStorage is after torch.half, but for these.
_TYPES = {"byte": "uint8", "char": "int8", "complexfloat": "cfloat", "complexdouble": "cdouble"}


class _Inert:
    """Stands for an object of the file. It keeps the arguments that were to make it, and drops all else."""

    name = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        return OrderedDict if full == "collections.OrderedDict" else type(name, (_Inert,), {"name": full})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_weights(path: Path) -> dict[str, Any] | None:
    """None if the file is not Lightning's. Raises UnpicklingError if it is damaged, or its weights are objects."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            top = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{top}/data.pkl") as file:
                content = _Unpickler(file).load()
            if not isinstance(content, dict) or "pytorch-lightning_version" not in content:
                return None
            return {key: _rebuilt(each, archive, top) for key, each in content["state_dict"].items()}
    except (zipfile.BadZipFile, AttributeError, TypeError, ValueError) as error:
        raise pickle.UnpicklingError(str(error)) from error


def _rebuilt(value: Any, archive: zipfile.ZipFile, top: str) -> Any:
    if type(value) in (dict, OrderedDict):  # a module's extra state
        return {key: _rebuilt(each, archive, top) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(each, archive, top) for each in value)
    if isinstance(value, bool | int | float | str | None):
        return value
    if value.name == "torch._utils._rebuild_parameter":
        return _rebuilt(value.arguments[0], archive, top)
    # A seventh argument marks a lazy conjugate or negation.
    if value.name != "torch._utils._rebuild_tensor_v2" or any(value.arguments[6:]):
        raise pickle.UnpicklingError(f"The weights hold a {value.name}")
    (_, kind, key, *_), offset, shape, stride = value.arguments[:4]
    stem = kind.name.removeprefix("torch.").removesuffix("Storage").lower()
    dtype = vars(torch)[_TYPES.get(stem, stem)]
    stored = bytearray(archive.read(f"{top}/data/{key}"))
    flat = torch.frombuffer(stored, dtype=dtype) if stored else torch.empty(0, dtype=dtype)
    return flat.as_strided(shape, stride, offset)
