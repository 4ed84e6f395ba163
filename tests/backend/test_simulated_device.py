"""The simulated accelerator and CUDA are held to one table."""

import os
import subprocess
import sys

import pytest

from support import PROJECT, ROOT

WAITS = """x.sum().item()
bool(x.sum())
x.tolist()
x.cpu()
host.copy_(x)
host.to(device)
x.copy_(host)
torch.tensor([1], device=device)
x.nonzero()
torch.where(x > 0)
x[x > 0]
x[ids > 0] = x[:2] + 1
x[[0, 1]]
x[0, 0] = 2
layer = torch.nn.Linear(1, 1); weight = layer.weight; assert layer.to(device).weight is weight
x[ids] = 2
x.masked_select(x > 0)
x.masked_fill(x > 0, x.sum())
ids.unique()
ids.unique_consecutive()
ids.bincount()
ids.histc(3)
ids.repeat_interleave(ids)
torch.equal(x, x + 0)
x[: ids[1]]"""
QUEUED = """x @ x + host.sum()
host.pin_memory().to(device, non_blocking=True)
torch.full((2,), 1.0, device=device)
x[ids]
x[ids] = x + 1
x[x > 0] = 0
x[0] = 2
ids % 2
ids.histc(3, 0, 2)
ids.repeat_interleave(2)
ids.repeat_interleave(ids, output_size=3)
torch.where(x > 0, x, 0)
torch.nn.functional.cross_entropy(x.requires_grad_(), ids).backward()
with torch.autocast(device.type, torch.bfloat16): assert (x @ x).dtype == torch.bfloat16
with torch.autocast(device.type, torch.bfloat16): assert x.bfloat16().softmax(0).dtype == torch.float32
state = torch.get_rng_state(); x.normal_(); assert state.equal(torch.get_rng_state())"""
REFUSED = """x + host
x @ host
torch.cat([x, host])
torch.nn.functional.embedding(torch.arange(3), x)"""


@pytest.mark.needs_torch("2.10")
@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_waits_and_refuses_where_cuda_does(device):
    table = {"waits": WAITS, "queued": QUEUED, "refused": REFUSED}
    expected = {line: outcome for outcome, lines in table.items() for line in lines.splitlines()}
    command = [sys.executable, PROJECT / "operations.py", device]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    printed = subprocess.check_output(command, input="\n".join(expected), text=True, env=env)
    assert dict(zip(expected, printed.splitlines(), strict=True)) == expected
