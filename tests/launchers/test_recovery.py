"""The launchers start a run again by themselves when one of its ranks has run out of memory."""

import pytest

pytestmark = pytest.mark.slow

CRAMPED = """
import torch

class Cramped:
    def before_fit(self, trainer):
        def watch(module, inputs, output):
            if module.training and trainer.rank == 1 and trainer.state.step >= 6 and len(output) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        trainer.model[2].register_forward_hook(watch)
"""
JOB = [
    "train",
    "experiment=gated",
    "run.dir=run",
    "launcher.ranks=2",
    "micro_batch_size=auto",
    "launcher.retries=0",
]


def assert_finishes(gated, *words):
    (gated.path / "cramped.py").write_text(CRAMPED)
    gated.onward(*JOB, "hooks.cramped._target_=cramped.Cramped", *words)
    record = gated.run("run").read()
    assert (record.status, record.step, len(record.attempts)) == ("finished", 24, 3)
    assert [(each.step, each.size) for each in record.shrinks] == [(6, 2), (6, 1)]


def test_locally(gated):
    assert_finishes(gated)


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_on_slurm_within_the_one_job(gated, slurm):
    assert_finishes(gated, "launcher=slurm", "launcher.wait=true")
    assert len({each.slurm_job for each in gated.run("run").read().attempts}) == 1
