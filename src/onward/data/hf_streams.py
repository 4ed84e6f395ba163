"""Streams of Hugging Face's `datasets`. All use of that library's private attributes is here."""

import copy
import logging
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import Any

from onward.backend import seeds
from onward.data.dataset import parts
from onward.data.digests import Digests, digests, steady
from onward.errors import Objections
from onward.parallel.mesh import Mesh

log = logging.getLogger(__name__)

_ROWS = 8


def is_hf_stream(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def has_shuffle_buffer(dataset: object) -> bool:
    """Such a stream's `state_dict` leaves out the rows in the buffer. Also true of a stream that wraps one."""
    return any(hasattr(stage, "buffer_size") for part in parts(dataset) for stage in _stages(part))


def starting_state(stream: Any) -> Any:
    """Where any stream's next pass begins. The library's `state_dict` tells where the last one ended."""
    if is_hf_stream(stream):
        return getattr(stream, "_starting_state_dict", None) or {}
    return stream.state_dict()


def own_copy(stream: Any) -> Any:
    """Streams made from one, as by `take` and `skip`, share its position, though they are separate objects."""
    try:
        return copy.deepcopy(stream)
    except (TypeError, RuntimeError):  # it holds a connection, say
        return stream


def first_rows(stream: Any) -> list[Digests]:
    """What is known to be the same whenever the stream starts. The stream itself is not moved."""
    if _lacks_seed(stream):
        return []
    probe = own_copy(stream)
    readings = []
    for _ in range(2):
        seeds.apply(0)
        probe.set_epoch(0)
        readings.append([digests(row) for row in islice(probe, _ROWS)])
    return steady(*readings)


def check_seed(stream: object, name: str, objections: Objections) -> None:
    if any(map(_lacks_seed, parts(stream))):
        objections.refuse(
            f"The {name} stream is shuffled without a seed, so it can neither resume exactly nor be split "
            "over ranks. Give it one, as in shuffle(seed=0).",
            "data",
        )


def own_share(stream: Any, name: str, mesh: Mesh) -> Any:
    """This rank's rows. A stream that the user has split already is left as it is."""
    if mesh.data_size == 1:
        return stream
    divided = getattr(stream, "_distributed", None) is not None
    rows, shuffles = zip(
        *mesh.ranks.gather(([] if divided else first_rows(stream), _seeds(stream))), strict=True
    )
    if any(rows[0]) and all(each == rows[0] for each in rows):
        divide = import_module("datasets.distributed").split_dataset_by_node
        return divide(stream, mesh.data_rank, mesh.data_size)
    if any(each != shuffles[0] for each in shuffles) and not _lacks_seed(stream):
        log.warning(
            f"The {name} stream has another shuffle seed on each rank, so ranks may read the same rows. "
            "Unless each has files or shards of its own, give all the same seed.",
            extra={"kept": True},
        )
    return stream


def _stages(stream: object) -> Iterator[Any]:
    waiting = [getattr(stream, "_ex_iterable", None)] if is_hf_stream(stream) else []
    while waiting:
        if (stage := waiting.pop()) is not None:
            yield stage
            waiting += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]


def _seeds(stream: object) -> list[int]:
    generators = [stage.generator for stage in _stages(stream) if hasattr(stage, "generator")]
    found = [getattr(each.bit_generator.seed_seq, "entropy", None) for each in generators]
    return [seed for seed in found if isinstance(seed, int)]


def _lacks_seed(stream: object) -> bool:
    return any(seed >> 64 for seed in _seeds(stream))  # NumPy draws 128 bits when it is given none
