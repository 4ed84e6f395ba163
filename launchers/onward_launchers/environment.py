"""The surroundings that a job starts in: its variables, and the port at which its ranks meet."""

import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def for_ranks(
    variables: Mapping[str, str | None], nodes: int, ranks: int, host: str, port: int
) -> dict[str, str]:
    """`variables`, less those that are None or submitit's, and with what torchrun would tell every rank."""
    kept = {k: v for k, v in variables.items() if v is not None and not k.startswith("SUBMITIT_")}
    sizes = {"WORLD_SIZE": str(nodes * ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return {**kept, **sizes, "MASTER_ADDR": host, "MASTER_PORT": str(port)}


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port, which the system gives to nobody else during the seconds until rank 0 listens on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere rank 0 could not share it
            holder.close()
        yield port
