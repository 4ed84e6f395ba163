"""On an accelerator the next batch is loaded while the device works. Here the CPU is taken for one."""

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward import Data
from onward.backend.device import Device
from support import assert_same
from support.project import mine
from support.training import Calls, fit, interrupt, paused


@pytest.fixture
def accelerated(monkeypatch):
    return lambda: monkeypatch.setattr(Device, "is_async", True)


class Listed(mine.Points):
    """Notes what is read after `read` is set, and cannot read `bad`."""

    read = bad = None

    def __getitem__(self, index):
        if self.read is not None:
            self.read.append(index)
        if index == self.bad:
            raise OSError("unreadable")
        return super().__getitem__(index)


def samples_read_at_each_step(hooks):
    points = Listed(16)
    counts = []
    start = Calls(before_epoch=lambda trainer: setattr(points, "read", []))
    with register_optimizer_step_pre_hook(lambda *_: counts.append(len(points.read))):
        fit("run", data=Data(points), hooks=[start, *hooks], duration=4)
    return counts


def test_the_next_batch_is_loaded_before_the_optimizer_steps(accelerated):
    accelerated()
    assert samples_read_at_each_step([]) == [8, 12, 16, 16]


def test_not_while_a_hook_could_change_the_dataset(accelerated):
    accelerated()
    assert samples_read_at_each_step([Calls(after_step=lambda trainer: None)]) == [4, 8, 12, 16]


@pytest.mark.parametrize(
    ("kind", "workers"), [("points", 0), ("stream", 0), ("stateful", 0), ("stateful", 1)]
)
def test_it_changes_no_bit_even_through_a_pause(accelerated, kind, workers):
    settings = {"workers": workers, "micro_batch_size": 3, "eval": {"every": 4}}
    fit("plain", data=mine.data(kind=kind), **settings)
    accelerated()
    steps = iter(range(1, 100))
    with register_optimizer_step_pre_hook(lambda *_: interrupt() if next(steps) in (2, 5) else None):
        for _ in range(2):
            with paused():
                fit("ahead", data=mine.data(kind=kind), **settings)
        fit("ahead", data=mine.data(kind=kind), **settings)
    assert_same("ahead", "plain")


def test_a_bad_sample_fails_only_the_update_that_needs_it(accelerated):
    accelerated()
    points = Listed(16)
    points.bad = 9
    data = Data(points, order=range(16))
    assert fit("short", data=data, duration=2).state.step == 2
    with pytest.raises(OSError, match="unreadable"):
        fit("long", data=data, duration=3)
