from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from onward.data.collectives import checked_exchanges


def test_only_the_tasks_own_thread_is_checked(monkeypatch):
    """A save's exchanges would else be mixed into the loop's, and gloo would abort."""
    monkeypatch.setattr(dist.ProcessGroup, "allreduce", lambda *_: None)
    compared = []
    ranks = SimpleNamespace(size=2, gather=lambda size: compared.append(size) or [size, size])

    def exchange(size):
        dist.ProcessGroup.allreduce(SimpleNamespace(size=lambda: 2), [torch.zeros(size)])

    with checked_exchanges(SimpleNamespace(uneven="advice"), ranks), ThreadPoolExecutor(1) as saver:
        saver.submit(exchange, 3).result()
        exchange(5)
    assert compared == [5]
