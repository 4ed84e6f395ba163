"""How ranks find each other: where they meet, who is missing, and which network interface joins them.

torch's `env://` was tried in its place, with torch 2.13, on the hosts of tests/parallel/test_rendezvous.py:
- Two hosts that map their own names to 127.0.1.1, as Debian does, could not connect.
- Of five restarts by torchrun, two failed on the address of a dead rank.
- Ranks on one host opened their store, which anyone may write to, on every interface.
- A missing rank is counted but not named, and only after the timeout of every collective, which here is days.
"""

import ipaddress
import logging
import os
import socket
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from onward.errors import InputError, RunError, abridge
from onward.run.placement import Place

log = logging.getLogger(__name__)

PATIENCE_VARIABLE = "ONWARD_JOIN_SECONDS"
_WARNING_SECONDS = 60
_LOOPBACK = "127.0.0.1"


class AbsentError(RunError):
    """The ranks have not met. Another attempt may have more luck."""


class Rendezvous:
    """Owns one rank's wait for the others, which lasts `seconds` at most."""

    def __init__(self, place: Place, seconds: float) -> None:
        self._place = place
        self._began = time.monotonic()
        self._warned = False
        self._announce: Callable[[], None] = lambda: None
        given = os.environ.get(PATIENCE_VARIABLE)
        try:
            self.seconds = float(given or seconds)
        except ValueError:
            raise InputError(f"{PATIENCE_VARIABLE}={given} must be a number of seconds.") from None

    def open_store(self) -> Any:
        """The key-value store at which all ranks have arrived. Rank 0 serves it, unless torchrun does."""
        host, port = _meeting_point()
        torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        serves = self._place.rank == 0 and not torchruns
        local = not torchruns and _all_local(host, self._place.size)
        if local:
            host = _LOOPBACK
        listener = _listen(local, port) if serves else None
        if not serves and not self._wait(lambda: _answers(host, port), lambda: f"rank 0 at {host}:{port}"):
            raise self._absence(f"Rank 0 did not answer at {host}:{port}")
        try:
            store: Any = dist.TCPStore(  # type: ignore[attr-defined]
                _LOOPBACK if serves else host,
                port,
                is_master=serves,
                timeout=timedelta(hours=1),
                wait_for_workers=False,
                master_listen_fd=listener,
            )
            if torchruns:
                store = self._unused_part(store)
            self.attend(store, _LOOPBACK if serves else host)
        except dist.DistError as error:
            raise AbsentError(f"Rank 0 left {host}:{port} before all ranks had met. See its log.") from error
        return store

    def _unused_part(self, store: Any) -> Any:
        """torchrun's store outlives the ranks that it restarts, with their addresses. Its count of restarts
        differs between hosts.

        So rank 0 names a new part, with the number of ranks that have ever asked for one. A name whose
        number includes this rank is not that of an earlier rank 0.
        """
        if self._place.rank == 0:
            name = f"onward {uuid.uuid4().hex}"
            self._announce = lambda: store.set("onward part", f"{store.add('onward asked', 0)} {name}")
        else:
            number = store.add("onward asked", 1)

            def answered() -> bool:
                return bool(
                    store.check(["onward part"]) and int(store.get("onward part").split()[0]) >= number
                )

            if not self._wait(answered, lambda: "rank 0"):
                raise self._absence(f"Rank 0 of {self._place.size} did not arrive")
            name = store.get("onward part").decode().partition(" ")[2]
        return dist.PrefixStore(name, store)  # type: ignore[attr-defined]

    def attend(self, store: Any, leader: str) -> None:
        """Wait for every rank, and tell gloo the interface that leads to them.

        Left alone, gloo takes the address of the host's own name, which Debian maps to 127.0.1.1.
        """
        store = dist.PrefixStore("onward", store)  # type: ignore[attr-defined]
        own = _source_address(leader)
        if own is not None:
            store.set("remote", own)
        store.set(f"rank {self._place.rank}", "")
        store.add("arrived", 1)

        def missing() -> str:
            absent = [rank for rank in range(self._place.size) if not store.check([f"rank {rank}"])]
            return f"rank{'s' * (len(absent) > 1)} {abridge(absent)} of {self._place.size}"

        def settled() -> bool:
            return bool(store.add("arrived", 0) >= self._place.size or store.check(["missing"]))

        if not self._wait(settled, missing):
            store.set("missing", missing())
        if store.check(["missing"]):
            names = store.get("missing").decode()
            time.sleep(1 if self._place.rank == 0 else 0)  # the others have yet to read it here
            raise self._absence(f"{names.capitalize()} did not arrive")
        if own is None:  # on the leader's host
            own = _source_address(store.get("remote").decode()) if store.check(["remote"]) else _LOOPBACK
        if own is not None and (interface := _interface(own)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def _wait(self, done: Callable[[], bool], awaited: Callable[[], str]) -> bool:
        while not done():
            self._announce()
            waited = time.monotonic() - self._began
            if waited > self.seconds:
                return False
            if waited > _WARNING_SECONDS and not self._warned:
                self._warned = True
                log.warning(f"Rank {self._place.rank} is still waiting for {awaited()}.")
            time.sleep(min(0.25, 0.01 + waited / 50))
        return True

    def _absence(self, what: str) -> AbsentError:
        return AbsentError(
            f"{what} within {self.seconds:g}s. Check that every rank was started, and can reach MASTER_ADDR. "
            f"If they only start slowly, raise {PATIENCE_VARIABLE}."
        )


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


def _all_local(leader: str, size: int) -> bool:
    """Whether all ranks are known to be on this host. What the leader's name resolves to does not tell."""
    if leader in ("localhost", "::1") or leader.startswith("127."):
        return True
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] == str(size)
    step = os.environ.get("SLURM_STEP_NUM_NODES"), os.environ.get("SLURM_STEP_NUM_TASKS")
    return step == ("1", str(size))


def _listen(local: bool, port: int) -> int:
    both = not local and socket.has_dualstack_ipv6()
    address = _LOOPBACK if local else ""
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server((address, port), family=family, dualstack_ipv6=both).detach()
    except OSError as error:
        raise InputError(
            f"The ranks cannot meet at port {port}: {error.strerror}. Set MASTER_PORT to a free port."
        ) from None


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5) as probe:
        return bool(probe.getsockname() != probe.getpeername())  # a free local port can connect to itself
    return False


def _source_address(host: str) -> str | None:
    """This machine's address on the route to `host`. None if `host` is this machine, or has no route."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # this sends nothing
                own = str(probe.getsockname()[0])
                return None if own == target[0] or ipaddress.ip_address(own).is_loopback else own
    return None


def _interface(address: str) -> str | None:
    """The interface that has `address`, unless gloo would take that for its loopback address."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries]
        if address in addresses and (address == _LOOPBACK or _LOOPBACK not in addresses):
            return name
    return None
