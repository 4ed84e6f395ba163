"""Loader processes that outlive any pausing signal and never outlive the loop."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward import signals

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int, worker: int) -> None:
    """torch's own check is made only between two samples, and misses a parent that died just after the fork.

    Linux sends the signal when the thread that made the worker ends, so that must be the loop's.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent and multiprocessing.get_start_method() != "forkserver":
        os._exit(1)


def _unchanged(item: Any) -> Any:
    return item


class Workers:
    """The items of `dataset`, or `dataset[key]` for each of `keys`, in order. With no workers, made here."""

    def __init__(
        self, dataset: Any, count: int, *, keys: Iterable[Any] | None = None, pin: bool = False
    ) -> None:
        self._items: Iterator[Any]
        self._ahead: Future[Any] | None = None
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
            worker_init_fn=partial(_die_with, os.getpid()),
            generator=torch.Generator(),  # or it would draw from the global one
        )
        others = set(multiprocessing.active_children())
        with signals.blocked():
            self._items = iter(loader)
        self._processes = [child for child in multiprocessing.active_children() if child not in others]

    def __iter__(self) -> "Workers":
        return self

    def __next__(self) -> Any:
        ahead = self._ahead
        self._ahead = None
        return next(self._items) if ahead is None else ahead.result()

    def read_ahead(self, prepare: Callable[[Any], Any] = _unchanged) -> None:
        """Make the next item now. An error waits until it is asked for, since the run may end first."""
        if self._ahead is None:
            self._ahead = Future()
            try:
                self._ahead.set_result(prepare(next(self._items)))
            except Exception as error:
                self._ahead.set_exception(error)

    def close(self) -> None:
        # Dropping the iterator asks the workers to leave. Its last resort is TERM, which they block.
        self._items = iter(())
        self._ahead = None
        for process in self._processes:
            if process.is_alive():
                process.kill()
                process.join()
