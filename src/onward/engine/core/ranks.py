"""The processes of one attempt, and the few things that they tell each other."""

import atexit
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.errors import InputError, RunError
from onward.runs import placement

T = TypeVar("T")

# The watchdog, which the user sets, decides when a wait is too long.
_TIMEOUT = timedelta(days=7)


class Ranks:
    """Owns the groups over which the ranks exchange plain values."""

    def __init__(self, rank: int = 0, size: int = 1, local: int = 0) -> None:
        self.rank = rank
        self.size = size
        self.local = local
        # Plain values travel over gloo, so they never wait for a GPU. A group serves one thread.
        self._groups = (
            [dist.new_group(backend="gloo", timeout=_TIMEOUT) for _ in range(2)] if size > 1 else []
        )
        if self._groups:
            atexit.register(self._close)

    def _close(self) -> None:
        """Let go of the groups, which waits for their threads.

        A gloo thread frees its tensors after the caller has moved on, and aborts the process if Python is
        shutting down by then.
        """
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


@cache
def join() -> Ranks:
    """Meet the other ranks, if this process was started as one of several."""
    place = placement.own()
    if dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size(), place.local)
    if place.size == 1:
        return Ranks()
    host, port = _meeting_point()
    store = None
    if socket.gethostbyname(host).startswith("127.") and "TORCHELASTIC_RUN_ID" not in os.environ:
        # Left to itself, torch would listen on every interface.
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        listener = _listen(host, port) if place.rank == 0 else None
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, place.size, place.rank == 0, timedelta(hours=1), master_listen_fd=listener
        )
    else:
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_TIMEOUT)
    return Ranks(place.rank, place.size, place.local)


def _listen(host: str, port: int) -> int:
    try:
        return socket.create_server((host, port)).detach()
    except OSError as error:
        raise InputError(
            f"The ranks cannot meet at {host}:{port}: {error.strerror}. Set MASTER_PORT to a free port."
        ) from None


def _meeting_point() -> tuple[str, int]:
    host = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT")
    if not (host and port) and "SLURM_STEP_NODELIST" not in os.environ:
        raise InputError(
            "WORLD_SIZE is set without MASTER_ADDR and MASTER_PORT. Unset it, or start with torchrun."
        )
    if not host:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        host = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    if not port:  # below the ports that the system hands out
        return host, 20000 + (int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])) % 12000
    return host, int(port)


def lost_a_peer(error: BaseException) -> bool:
    """Whether this error only echoes the death of another rank."""
    phrases = ("connection closed", "connection reset", "broken pipe", "remote process exited")
    text = str(error).lower()
    from_torch = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text)
    return isinstance(error, dist.DistNetworkError) or (
        from_torch and any(phrase in text for phrase in phrases)
    )
