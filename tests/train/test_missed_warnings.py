"""What would leave a result wrong if it were only a warning."""

import pytest
from torch import nn

from onward import Hook, InputError
from onward.errors import RunError
from support import record, saved_steps
from support.project import mine
from support.training import Calls, fit


@pytest.mark.parametrize("method", ["after_steps", "before_eval", "on_train_batch_end"])
def test_a_hook_whose_method_would_never_be_called_is_refused(method):
    hook = type("Misnamed", (Hook,), {method: lambda self, trainer: None})()
    with pytest.raises(InputError, match=f"{method} is not an event"):
        fit("run", hooks=[hook])


def test_a_hook_may_have_helpers_and_the_events_of_another_library():
    class Both(Hook):
        def after_step(self, trainer):
            self.after_each()

        def after_each(self):
            pass

        def on_train_batch_end(self):
            self.after_each()

    fit("run", hooks=[Both()], duration=1)
    (warning,) = record("run")["warnings"]
    assert "on_train_batch_end" in warning


def test_a_parameter_that_the_first_pass_makes_is_refused_at_once():
    def task(model, batch):
        model.gain = getattr(model, "gain", None) or nn.Linear(1, 1)
        return mine.task(model, batch)

    with pytest.raises(InputError, match=r"gained gain\.weight"):
        fit("run", task=task)
    assert record("run")["step"] <= 1


def test_a_parameter_that_comes_later_fails_the_run_once_it_is_saved():
    def grow(trainer):
        if trainer.state.step == 4:
            trainer.model.gain = nn.Linear(1, 1)

    with pytest.raises(RunError, match=r"gained gain\.weight.*Step 4 is saved"):
        fit("run", hooks=[Calls(after_step=grow)], checkpoint={"every": 4})
    assert saved_steps("run")[-1] == 4
