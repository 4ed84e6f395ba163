"""Unix sockets between ranks that share a host, for a yes or no after each update.

A gloo collective passes through two more threads on each rank, and can take as long as a small model's passes.
"""

import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist


class OneHost:
    """Owns a socket to each rank and one from each, itself included, unless some rank cannot be reached so."""

    def __init__(self, gather: Callable[[Any], list[Any]], cleanup: ExitStack) -> None:
        """Every rank must call."""
        with ExitStack() as setup:
            listener = setup.enter_context(socket.socket(socket.AF_UNIX))
            try:
                path = setup.enter_context(tempfile.TemporaryDirectory()) + "/rank"
                listener.bind(path)
                listener.listen()
            except OSError:  # a socket's path holds only some hundred bytes
                path = ""
            places = gather((socket.gethostname(), path))
            near = len({host for host, _ in places}) == 1 and all(path for _, path in places)
            self._outgoing = [cleanup.enter_context(socket.socket(socket.AF_UNIX)) for _ in places if near]
            errors = [each.connect_ex(path) for each, (_, path) in zip(self._outgoing, places, strict=False)]
            self.connected = all(gather(near and not any(errors)))
            self._incoming = [cleanup.enter_context(listener.accept()[0]) for _ in places if self.connected]
        for each in self._outgoing + self._incoming:
            each.settimeout(None)  # whatever the user's code has made the default

    def any(self, own: bool) -> bool:
        """Whether it is so on any rank."""
        try:
            for each in self._outgoing:
                each.send(b"y" if own else b"n")
            answers = [each.recv(1) for each in self._incoming]
        except ConnectionError:
            answers = [b""]
        if not all(answers):
            raise dist.DistNetworkError("Connection closed by another rank.")
        return b"y" in answers
