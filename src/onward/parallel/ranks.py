"""The processes of one attempt, and the few things that they tell each other."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.backend import compat
from onward.config.spans import Span
from onward.errors import InputError, RunError
from onward.parallel.one_host import OneHost
from onward.parallel.rendezvous import AbsentError, Rendezvous
from onward.run import placement

T = TypeVar("T")

# The watchdog, which the user sets, decides when a wait is too long.
_TIMEOUT = timedelta(days=7)
JOIN_SECONDS = 180
_SHORTEST_JOIN_SECONDS = 30

_joined: "Ranks | None" = None


class Ranks:
    """Owns the groups over which the ranks exchange plain values."""

    def __init__(self, rank: int = 0, size: int = 1, local: int = 0) -> None:
        self.rank = rank
        self.size = size
        self.local = local
        # Plain values travel over gloo, so they never wait for a GPU. A group serves one thread.
        self._groups: list[Any] = []
        for _ in range(2 if size > 1 else 0):
            with compat.quiet_gloo():
                self._groups.append(dist.new_group(backend="gloo", timeout=_TIMEOUT))
        if self._groups:
            self._sockets = ExitStack()
            self._one_host = OneHost(self.gather, self._sockets)
            atexit.register(self._close)

    def _close(self) -> None:
        """Let go of the groups, which waits for their threads.

        A gloo thread frees its tensors after the caller has moved on, and aborts the process if Python is
        shutting down by then.
        """
        self._sockets.close()
        while self._groups:
            group = self._groups.pop()
            if dist.is_initialized():  # a script may have destroyed them all
                dist.destroy_process_group(group)

    def gather(self, value: T, *, background: bool = False) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._groups[background])
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """As `gather`, for equally many numbers from each rank: one collective, and no pickle."""
        if self.size == 1:
            return [list(numbers)]
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, group=self._groups[0])
        return [row.tolist() for row in rows]

    def any(self, own: bool) -> bool:
        """Whether it is so on any rank. On one host that takes no collective."""
        if self.size > 1 and self._one_host.connected:
            return self._one_host.any(own)
        return [1] in self.gather_numbers([own])

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank gets its result, or its refusal."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function()
            except (InputError, RunError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, InputError | RunError):
            raise outcome
        return outcome  # type: ignore[no-any-return]


def join(patience: float = JOIN_SECONDS) -> Ranks:
    """Meet the other ranks, if this process was started as one of several. Only the first call waits."""
    global _joined
    _joined = _joined or _meet(patience)
    return _joined


def patience(watchdog: Span | None, *, script: bool = False) -> float:
    """The seconds to wait for another rank. A script's may be busy with its data for long before it comes."""
    seconds = max(_SHORTEST_JOIN_SECONDS, watchdog.amount) if watchdog else _TIMEOUT.total_seconds()
    return seconds if script else min(seconds, JOIN_SECONDS)


def _meet(patience: float) -> Ranks:
    place = placement.own()
    if dist.is_initialized():
        place = placement.Place(dist.get_rank(), dist.get_world_size(), place.local)
        if place.size > 1 and "MASTER_ADDR" in os.environ:
            store = compat.default_store()
            Rendezvous(place, patience).attend(store, os.environ["MASTER_ADDR"])
        return Ranks(*place)
    if place.size == 1:
        return Ranks()
    rendezvous = Rendezvous(place, patience)
    store = rendezvous.open_store()
    outcome: Future[Ranks] = Future()
    # In a thread, since gloo would wait as long for a connection as it may for an exchange.
    threading.Thread(target=_connect, args=(store, place, outcome), daemon=True).start()
    if not wait([outcome], min(rendezvous.seconds, _TIMEOUT.total_seconds())).done:
        raise AbsentError(
            f"The ranks met, but could not connect within {rendezvous.seconds:g}s over the interface "
            f"{os.environ.get('GLOO_SOCKET_IFNAME')}. Open the firewall between them, or set GLOO_SOCKET_IFNAME."
        )
    return outcome.result()


def _connect(store: Any, place: placement.Place, outcome: "Future[Ranks]") -> None:
    kind = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
    native = dist.Backend.default_device_backend_map.get(kind, "gloo")
    backend = native if native == "gloo" else f"cpu:gloo,{kind}:{native}"
    # NCCL's watchdog would abort the process on a CUDA error, before Python could tell a bad GPU from a bug.
    # In mode 1, torchrun's, it first cuts a failed collective short, and a rank that lived would use the result.
    if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING")) != "1":
        os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
    try:
        with compat.quiet_gloo():
            dist.init_process_group(
                backend, store=store, rank=place.rank, world_size=place.size, timeout=_TIMEOUT
            )
        atexit.register(_leave)
        outcome.set_result(Ranks(*place))
    except BaseException as error:
        outcome.set_exception(error)


def _leave() -> None:
    # After an uncaught exception, NCCL would wait for exchanges that will never complete.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def lost_a_peer(error: BaseException) -> bool:
    """Whether this error only echoes the death of another rank."""
    phrases = ("connection closed", "connection reset", "broken pipe", "remote process exited")
    text = str(error).lower()
    from_torch = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text)
    return isinstance(error, dist.DistNetworkError) or (
        from_torch and any(phrase in text for phrase in phrases)
    )
