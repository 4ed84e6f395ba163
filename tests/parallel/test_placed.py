from collections import Counter

import pytest
import torch

from support import assert_same
from support.project import mine
from support.training import fit, net

UPDATES = 3


def measured(run, **memory):
    """How often each layer ran in training, and the most numbers that a forward pass kept for its backward."""
    model = net()
    calls = Counter()
    kept = []
    for name, layer in {"block": model.blocks[0][0], "head": model.head}.items():
        layer.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))

    def keep(tensor):
        kept[-1] += tensor.numel()
        return tensor

    def task(model, batch):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return mine.task(model, batch)

    fit(run, model, mine.data(size=64, val=0), task, duration=UPDATES, batch_size=16, memory=memory)
    return calls, max(kept)


@pytest.mark.parametrize("blocks", [[], ["blocks.*"]])
def test_recomputing_runs_blocks_twice_keeps_less_and_changes_no_bit(blocks):
    plain_calls, plain_kept = measured("plain")
    calls, kept = measured("recomputed", recompute=True, blocks=blocks)
    assert plain_calls == {"block": UPDATES, "head": UPDATES}
    assert calls == {"block": 2 * UPDATES, "head": UPDATES}
    assert kept < 0.7 * plain_kept
    assert_same("recomputed", "plain")
