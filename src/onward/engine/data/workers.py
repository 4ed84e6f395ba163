"""Loader processes that outlive any pausing signal and never outlive the loop."""

import multiprocessing
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward import signals


def _unchanged(item: Any) -> Any:
    return item


class Workers:
    """The items of `dataset`, or `dataset[key]` for each of `keys`, in order. With no workers, made here."""

    def __init__(
        self, dataset: Any, count: int, *, keys: Iterable[Any] | None = None, pin: bool = False
    ) -> None:
        self._items: Iterator[Any]
        self._processes: list[multiprocessing.process.BaseProcess] = []
        if count == 0:
            self._items = iter(dataset) if keys is None else map(dataset.__getitem__, keys)
            return
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=keys,
            num_workers=count,
            collate_fn=_unchanged,
            pin_memory=pin,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        others = set(multiprocessing.active_children())
        with signals.blocked():
            self._items = iter(loader)
        self._processes = [child for child in multiprocessing.active_children() if child not in others]

    def __iter__(self) -> "Workers":
        return self

    def __next__(self) -> Any:
        return next(self._items)

    def close(self) -> None:
        # Dropping the iterator asks the workers to leave. Its last resort is TERM, which they block.
        self._items = iter(())
        for process in self._processes:
            if process.is_alive():
                process.kill()
                process.join()
