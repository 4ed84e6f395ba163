"""A task that holds a frozen teacher."""

from pathlib import Path

import pytest
import torch
from torch import nn

from onward import Data
from support import assert_same
from support.training import fit, pause_at, paused

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Distil(nn.Module):
    def __init__(self, seed=0, drifts=False):
        super().__init__()
        torch.manual_seed(seed)
        self.teacher = nn.Sequential(nn.Linear(4, 1 << 15), nn.Dropout(), nn.Linear(1 << 15, 4))
        self.teacher.eval().requires_grad_(False)
        self.drifts = drifts

    def forward(self, model, rows):
        assert not any(each.training for each in self.teacher.modules())
        if self.drifts and model.training:
            self.teacher[2].bias.add_(0.1)
        return (model(rows) - self.teacher(rows)).square().mean()


def train(run, task, *hooks):
    torch.manual_seed(0)
    often = {"checkpoint": {"every": 1, "keep_last": 9}, "eval": {"every": 2}}
    fit(run, nn.Linear(4, 4), Data(ROWS[:12], ROWS[12:]), task, hooks, duration=5, **often)


@pytest.mark.parametrize("drifts", [False, True])
def test_it_is_stored_once_stays_in_eval_mode_and_comes_back_on_resume(drifts):
    with paused():
        train("broken", Distil(0, drifts), pause_at(3))
    train("broken", Distil(1, drifts))
    train("unbroken", Distil(0, drifts))
    assert_same("broken", "unbroken")
    assert len(list(Path("broken/checkpoints").glob("step_*"))) == 5
    sizes = {each.stat().st_ino: each.stat().st_size for each in Path("broken/checkpoints").glob("step_*/*")}
    assert 1 << 20 < sum(sizes.values()) < 2 << 20
