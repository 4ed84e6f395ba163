"""What `before_fit` does to the model, and how a resume treats it."""

import pytest
import torch
from torch import nn

from onward import Data, InputError
from support import assert_same
from support.project import mine
from support.training import Calls, fit, net, pause_at, paused


def share_a_mask(trainer):
    mask = torch.tensor([1.0, 0.0, 1.0])
    for layer in (trainer.model.stem, trainer.model.head):
        layer.register_buffer("mask", mask, persistent=False)


def masked(model, batch):
    return (model(batch["x"]) * model.stem.mask * model.head.mask).square().mean()


def test_a_buffer_that_before_fit_shares_between_modules_survives_a_resume():
    fit("unbroken", task=masked, hooks=[Calls(before_fit=share_a_mask)])
    with paused():
        fit("run", task=masked, hooks=[Calls(before_fit=share_a_mask), pause_at(2)])
    fit("run", task=masked, hooks=[Calls(before_fit=share_a_mask)])
    assert_same("run", "unbroken")


def test_a_hook_that_a_script_adds_keeps_its_buffer_and_attribute():
    def cached():
        model = net()
        model.register_buffer("cache", torch.ones(1), persistent=False)
        model.scale = 1.0
        return model

    def prepare(trainer):
        trainer.model.register_buffer("updates", torch.zeros(()))
        trainer.model.scale = 2.0

    with paused():
        fit("run", cached(), hooks=[pause_at(2)])
    counting = Calls(before_fit=prepare, after_step=lambda trainer: trainer.model.updates.add_(1))
    model = fit("run", cached(), hooks=[counting]).model
    assert (model.updates, model.scale) == (8, 2.0)


class Counted(nn.Module):
    calls = 0

    def forward(self, model, batch):
        self.calls += model.training
        return mine.task(model, batch)

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def test_a_module_task_whose_state_is_a_number_resumes():
    with paused():
        fit("run", task=Counted(), hooks=[pause_at(2)])
    assert fit("run", task=Counted()).task.calls == 10


def test_a_stream_whose_state_cannot_be_stored_is_refused_at_the_start():
    class Unstorable(mine.StatefulStream):
        def state_dict(self):
            return {"rest": (index for index in range(3))}

    with pytest.raises(InputError, match="cannot store"):
        fit("run", data=Data(Unstorable(8)))
