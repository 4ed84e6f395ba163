"""From the user's `Data` to what each loader reads."""

import copy
from typing import Any

from onward.engine.core.mesh import Mesh
from onward.engine.core.stateful import is_stateful
from onward.engine.data import hf_streams
from onward.engine.data.dataset import Data, Split, is_stream, parts, validation_sets
from onward.errors import InputError


def make_splits(data: Data, drop_last: bool, mesh: Mesh) -> tuple[Split, list[Split]]:
    """The training split and the validation splits. Reading the latter never moves the former."""
    train = Split("train", data.train, data.collate, drop_last)
    trained = {id(part) for part in parts(data.train) if _has_position(part)}
    collate = data.collate if data.val_collate is None else data.val_collate
    others = []
    for name, dataset in validation_sets(data).items():
        split = Split(name, dataset, collate)
        shared = any(id(part) in trained for part in parts(dataset))
        if shared and is_stream(dataset) and not hf_streams.is_hf_stream(dataset):
            split.dataset = _copy(dataset, name)
        elif shared and not is_stream(dataset):
            split.shares_with = train
        others.append(split)
    for split in (train, *others):
        if hf_streams.is_hf_stream(split.dataset):
            split.undivided = hf_streams.own_copy(split.dataset)
            split.dataset = hf_streams.own_share(split.undivided, split.name, mesh)
    return train, others


def _has_position(dataset: Any) -> bool:
    return hasattr(dataset, "set_epoch") or (is_stream(dataset) and is_stateful(dataset))


def _copy(stream: Any, name: str) -> Any:
    try:
        return copy.deepcopy(stream)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The {name} stream is also trained on, and cannot be copied ({error}). Build a second one for it."
        ) from None
