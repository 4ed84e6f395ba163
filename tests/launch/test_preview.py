"""The rates that are foretold from a checkpoint are those that the changed run then uses."""

import pytest
import torch
from torch.optim import lr_scheduler

from onward.config import fields
from onward.config.schema import Settings
from onward.launch import preview
from onward.run.directory import Run
from support import curves
from support.training import DEFAULTS, fit

HEAD = {"head": {"match": "head.*", "lr": 0.1, "optimizer": "sgd", "start_after": 2, "scheduler": "linear"}}


def foretold(settings):
    checkpoint = Run.open("run").checkpoints.latest()
    return preview.stand_ins(checkpoint, fields.fill(Settings, {**DEFAULTS, **settings}))


@pytest.mark.parametrize(
    "settings",
    [
        {"components": HEAD},
        {"scheduler": lr_scheduler.OneCycleLR},
        {"scheduler": {"_target_": lr_scheduler.CosineAnnealingLR, "T_max": "100%", "interval": "epoch"}},
    ],
)
def test_the_foretold_rates_are_those_of_the_next_update(settings):
    fit("run", duration="1ep", **settings)
    components = foretold({**settings, "duration": "3ep"})
    fit("run", duration="3ep", **settings)
    rates = {name: (each[6], each[7]) for name, each in curves("run").items() if name.startswith("lr/")}
    assert {f"lr/{each.name}": (each.lr_used, each.next_rate()) for each in components} == rates


def test_rates_that_depend_on_the_model_are_not_foretold():
    fit("run", duration=2)
    assert foretold({"optimizer": lambda model, lr: torch.optim.SGD(model.parameters(), lr)}) is None
    assert foretold({"scheduler": {"_target_": lr_scheduler.OneCycleLR, "max_lr": [1, 2]}}) is None


def test_a_dry_run_shows_the_diff_and_the_rates_beside_its_script(project):
    project.train(
        "run", "duration=4", "lr=0.01", "scheduler=linear", "scheduler.warmup=0", "scheduler.floor=0"
    )
    for fork in ([], ["--fork", "branch"]):
        result = project.onward(
            "resume", "run", *fork, "duration=8", "launcher=slurm", "launcher.dry_run=true"
        )
        assert "+ duration: 8" in result.err
        assert "was 0.0025 before the change, at update 4, and is 0.005 after it" in result.err
        assert result.out.startswith("#!") and "The rate" not in result.out
