"""The buffers of a save. Without a GPU, the CPU's tensors stand in for its, and CUDA's pinning is a record."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from onward import Data
from onward.checkpoint import writer
from support import assert_same, wait_for, weights
from support.training import Calls, fit

WEIGHT_BYTES = 130 * 130 * 4  # just over a power of two


class Pins:
    def __init__(self):
        self.held = {}
        self.calls = 0
        self.error = 0
        self.allowed = threading.Event()
        self.allowed.set()

    def cudaHostRegister(self, address, size, flags):
        assert self.allowed.wait(60)
        self.calls += 1
        if not self.error:
            self.held[address] = size
        return self.error

    def cudaHostUnregister(self, address):
        del self.held[address]


@pytest.fixture
def pins(monkeypatch):
    found = Pins()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: found)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(writer, "_on_gpu", lambda _: True)
    monkeypatch.setattr(writer, "_small", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    return found


def train(run, *hooks, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(130, 130), nn.Linear(130, 130))
    model[1].weight = model[0].weight
    data = Data(torch.randn(8, 130))
    fit(run, model, data, lambda model, x: model(x).square().mean(), hooks, duration=4, **settings)


def test_exactly_the_state_is_pinned_before_the_first_save_while_training_goes_on(pins, monkeypatch):
    def after_step(trainer):
        if trainer.state.step == 2:
            pins.allowed.set()
            wait_for(lambda: list(pins.held.values()) == [WEIGHT_BYTES] * 3)

    pins.allowed.clear()
    train("pinned", Calls(after_step=after_step), checkpoint={"every": 3})
    assert pins.calls == 3 and not pins.held
    monkeypatch.setattr(writer, "_on_gpu", lambda _: False)
    train("plain")
    assert_same("pinned", "plain")


def test_memory_that_cannot_be_pinned_still_saves(pins, capsys):
    train("pinned")
    pins.error = 2
    train("refused")
    assert capsys.readouterr().err.count("could not be pinned") == 1
    assert_same("refused", "pinned")


def test_a_buffer_is_released_with_its_tensor_but_not_by_a_fork(pins):
    buffers = writer.Staging(SimpleNamespace(torch=None, synchronize=lambda: None))
    for size in (1 << 16, 3 << 16):
        grown = torch.arange(size).bfloat16()
        assert torch.equal(buffers.copy({"file": {"grown": grown}})["file"]["grown"], grown)
        wait_for(lambda size=size: list(pins.held.values()) == [2 * size])
    if (child := os.fork()) == 0:
        buffers.reserve({})
        os._exit(len(pins.held))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    buffers.close()
    assert not pins.held


@pytest.mark.gpu
def test_on_a_gpu_the_buffers_are_pinned_early_and_survive_forked_workers(monkeypatch):
    made = []
    pinned = writer.Staging._pinned

    def noting(*given):
        buffer = pinned(*given)
        made.append((buffer.nbytes, buffer.is_pinned()))
        return buffer

    def after_step(trainer):
        if trainer.state.step == 2:
            wait_for(lambda: made.count((WEIGHT_BYTES, True)) == 3)
        last.update({key: value.cpu() for key, value in trainer.model.state_dict().items()})

    last = {}
    monkeypatch.setattr(writer.Staging, "_pinned", noting)
    train("run", Calls(after_step=after_step), device="cuda", workers=1, checkpoint={"every": 3})
    assert made.count((WEIGHT_BYTES, True)) == 3
    torch.testing.assert_close(weights("run"), last, rtol=0, atol=0)
    train("again", device="cuda")  # the memory was given back, and can be pinned anew
    assert_same("again", "run")


def test_only_a_save_that_training_runs_beside_copies_the_state(monkeypatch):
    copy, lent = writer.Staging.copy, []

    def noting(self, tables, **options):
        staged = copy(self, tables, **options)
        live = tables["model.safetensors"]
        lent.append(
            {each.data_ptr() == live[key].data_ptr() for key, each in staged["model.safetensors"].items()}
        )
        return staged

    monkeypatch.setattr(writer.Staging, "copy", noting)
    fit("run", duration=2, checkpoint={"every": 1}, eval={"every": None})
    assert lent[0] == {False}
    assert lent[-1] == {True}
