"""State that is a subclass of Tensor resumes exactly, or is refused at the start."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from onward import Hook, InputError
from support import assert_equal, record
from support.training import fit, net, pause_at, paused


class Scaled(torch.Tensor):
    """Has no memory of its own, as a quantised tensor has none. Its `copy_` rounds."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def of(cls, value):
        scale = float(value.abs().max()) / 100 + 1e-9
        return cls((value / scale).round().to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(op(args[0].codes), args[0].scale)
        if op is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].codes.copy_(args[1] / args[0].scale)
            return args[0]
        return op(*tree_map_only(cls, lambda each: each.codes * each.scale, args), **(kwargs or {}))


class Tagged(torch.Tensor):
    """Has memory of its own."""


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr, attach=False):
        super().__init__(params, {"lr": lr})
        self.attach = attach

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (each for each in group["params"] if each.grad is not None):
                state = self.state[each]
                state["mean"] = Scaled.of(each.grad + 0.9 * state.get("mean", 0))
                each -= group["lr"] * state["mean"]
                if self.attach:
                    state["mean"].other = object()


class Meddling(Hook):
    """Replaces a buffer and its own state, which both bear on the weights."""

    def __init__(self):
        self.total = torch.zeros(()).as_subclass(Tagged)
        self.total.tag = 0

    def after_step(self, trainer):
        model = trainer.model
        with torch.no_grad():
            model.first = Scaled.of(model.first + model.second + model.head.bias)
            self.total.tag += 1
            model.head.bias += 0.01 * self.total.tag * (model.first + model.base)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
        assert type(self.total) is Tagged


def train(run, *hooks, **optimizer):
    model = net()
    model.register_buffer("first", Scaled.of(torch.ones(3)))
    model.register_buffer("second", Scaled.of(torch.arange(3.0)))
    model.base = nn.Parameter(Scaled.of(torch.randn(3)), requires_grad=False)
    optimizer = {"_target_": Momentum, **optimizer}
    return fit(run, model, hooks=[Meddling(), *hooks], optimizer=optimizer).model


def test_optimizer_state_buffers_weights_and_hooks_resume_exactly():
    whole = train("whole")
    with paused():
        train("broken", pause_at(4))
    resumed = train("broken", pause_at())
    assert type(resumed.first) is type(resumed.base) is Scaled
    assert_equal(*({key: each + 0 for key, each in model.state_dict().items()} for model in (whole, resumed)))


def test_optimizer_state_that_cannot_be_stored_is_refused_as_soon_as_it_exists():
    with pytest.raises(InputError, match="mean/other is a object"):
        train("run", attach=True)
    assert record("run")["step"] <= 1
