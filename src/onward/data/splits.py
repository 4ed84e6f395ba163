"""From the user's `Data` to what each loader reads."""

import copy
from collections.abc import Mapping
from typing import Any

from onward.backend.stateful import is_stateful
from onward.data import hf_streams
from onward.data.dataset import Data, Split, is_stream, parts, test_sets, validation_sets
from onward.errors import InputError, abridge, suggest
from onward.parallel.mesh import Mesh


def make_splits(data: Data, drop_last: bool, mesh: Mesh) -> tuple[Split, list[Split]]:
    """The training split and the validation splits. Reading the latter never moves the former."""
    train = Split("train", data.train, data.collate, drop_last, in_shares=mesh.elastic)
    others = _beside(train, validation_sets(data), data, mesh)
    return _divided(train, mesh), others


def named_sets(data: Data, name: str | None = None) -> dict[str, Any]:
    """Those that a user means by `train`, `val`, `test`, or one set's name such as `test/hard`. By default all."""
    sets = {"train": data.train, **validation_sets(data), **test_sets(data)}
    return {key: dataset for key, dataset in sets.items() if name in (None, key, key.partition("/")[0])}


def choose_splits(data: Data, name: str, mesh: Mesh) -> list[Split]:
    """The `named_sets`, of which there must be one."""
    sets = named_sets(data)
    chosen = named_sets(data, name)
    if not chosen and name in ("val", "test"):
        kind = "validation" if name == "val" else "test"
        raise InputError(
            f"The data has no {kind} set. Give Data a {name}, name other data with data=..., "
            f"or choose another split: {abridge(sets)}."
        )
    if not chosen:
        raise InputError(f"There is no split {name}. {suggest(name, sets)}")
    return _beside(Split("train", data.train, data.collate), chosen, data, mesh)


def _beside(train: Split, sets: dict[str, Any], data: Data, mesh: Mesh) -> list[Split]:
    trained = {id(part) for part in parts(data.train) if _has_position(part)}
    splits = []
    for name, dataset in sets.items():
        collate = data.collate if name == "train" or data.val_collate is None else data.val_collate
        if isinstance(collate, Mapping):
            collate = collate.get(name, data.collate)
        split = Split(name, dataset, collate, micro_batch_size=data.val_batch_sizes.get(name))
        shared = any(id(part) in trained for part in parts(dataset))
        if shared and is_stream(dataset) and not hf_streams.is_hf_stream(dataset):
            split.dataset = _copy(dataset, name)
        elif shared and not is_stream(dataset):
            split.shares_with = train
        splits.append(_divided(split, mesh))
    return splits


def _divided(split: Split, mesh: Mesh) -> Split:
    if hf_streams.is_hf_stream(split.dataset):
        split.undivided = hf_streams.own_copy(split.dataset)
        split.dataset = hf_streams.own_share(split.undivided, split.name, mesh)
    return split


def _has_position(dataset: Any) -> bool:
    return hasattr(dataset, "set_epoch") or (is_stream(dataset) and is_stateful(dataset))


def _copy(stream: Any, name: str) -> Any:
    try:
        return copy.deepcopy(stream)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The {name} stream is also trained on, and cannot be copied ({error}). Build a second one for it."
        ) from None
