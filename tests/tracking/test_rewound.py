"""A failure that takes lines back from the journal takes them back from a tracker."""

import pytest
import torch

from onward.errors import RunError
from onward.run import journal
from onward.run.directory import Run
from support.project import mine, mishaps
from support.training import Calls, fit


@pytest.mark.parametrize("synced", ["in the streak", "after the failure"])
def test_the_curves_of_a_mended_run_are_its_journals(tracked, synced):
    run = Run("run")

    def train(bad):
        def task(model, batch):
            loss = mine.task(model, batch).total
            return loss * torch.nan if bad and vars(hook).get("step") == 3 else loss

        def before_step(trainer):
            hook.step = trainer.state.step
            if bad and synced == "in the streak" and trainer.state.dropped == 3:
                assert tracked.sync(run) and tracked.curve(run, "at") == [(3, 1)]

        hook = Calls(before_step=before_step, after_epoch=lambda trainer: trainer.log({"at": float(bad)}))
        fit("run", data=mishaps.data(size=20), task=task, hooks=[hook], non_finite_retries=3, duration=8)

    with pytest.raises(RunError, match="Step 3 is saved"):
        train(bad=True)
    assert tracked.sync(run)
    train(bad=False)
    assert tracked.sync(run)
    lines = [record for record, _ in journal.read(run.journal)]
    for name in {name for line in lines for name in line["metrics"] if not name.startswith(("speed", "sys"))}:
        expected = [(line["step"], line["metrics"][name]) for line in lines if name in line["metrics"]]
        assert tracked.curve(run, name) == expected
    assert tracked.count(run) == 1 + (synced == "in the streak" and tracked.name == "mlflow")
