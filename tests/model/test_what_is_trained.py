"""What is meant to learn does: in float32, in train mode, and by an optimizer."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from onward import Data, Hook, InputError, Run
from onward.hooks.ema import EMA
from support import assert_same, curves, record, weights
from support.project import mine
from support.training import Calls, fit, pause_at, paused

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def square(model, batch):
    return model(batch).float().square().mean()


def train(run, model, task=square, hooks=(), rows=X, **settings):
    return fit(
        run, model, Data(rows, rows), task, hooks, **{"duration": 4, "eval": {"check": False}, **settings}
    )


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_train_as_their_float32_copy_does_beside_frozen_ones_and_half_data(dtype):
    for run, kind in {"half": dtype, "wide": torch.float32}.items():
        model = layers().to(dtype).to(kind)
        model[0].requires_grad_(False)
        train(run, model, rows=X.to(dtype).to(kind), lr=2e-5)
    assert_same("half", "wide")
    assert (weights("half")["1.weight"] != 1).all()


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_half_weight_that_a_hook_unfreezes_is_widened_and_resumes_exactly(precision):
    def attempt(run, *pauses):
        model = layers()
        model[:2].bfloat16().requires_grad_(False)
        model[2].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        thaw = Calls(after_step=lambda trainer: trainer.state.step == 2 and model[1].requires_grad_(True))
        hooks = [thaw, EMA(), pause_at(*pauses)]
        train(run, model, hooks=hooks, rows=X.bfloat16(), lr=2e-5, precision=precision, duration=5)

    attempt("whole")
    for step in (1, 2, 3):
        with paused():
            attempt("run", step)
    attempt("run")
    assert_same("run", "whole")
    gains = weights("run")["1.weight"]
    assert gains.dtype == torch.float32 and (gains != 1).all()


def test_fp32_by_name_keeps_the_models_types_and_says_so():
    train("run", layers().bfloat16(), rows=X.bfloat16(), precision="fp32")
    assert weights("run")["1.weight"].dtype == torch.bfloat16
    assert "small updates are lost" in record("run")["warnings"][0]


class Pretrained(nn.Module):
    """A part that came in eval mode, under a new head. `seen` has its dropout's mode in each training call."""

    def __init__(self, teacher=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4)).eval()
        self.drop = nn.Dropout(0.5).eval()
        self.head = nn.Linear(4, 1)
        self.teacher = teacher
        self.seen = []

    def forward(self, x):
        if self.training:
            assert self.drop.training
            self.seen.append(self.body[2].training)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.teacher):
            x = self.body(x)
        return self.head(self.drop(x))


def test_a_trained_part_runs_as_after_a_loops_call_of_train():
    train("came", Pretrained())
    train("loop", Pretrained().train())
    assert_same("came", "loop")


def test_a_frozen_base_with_an_adapter_trains_with_dropout_and_a_frozen_part_does_not():
    adapted = Pretrained()
    adapted.body[:3].requires_grad_(False)
    frozen = Pretrained()
    frozen.body.requires_grad_(False)
    assert train("adapted", adapted).model.seen == [True] * 4
    assert train("frozen", frozen).model.seen == [False] * 4


def test_a_teacher_that_only_no_grad_freezes_stays_in_eval_mode():
    frozen = Pretrained(teacher=True)
    frozen.body.requires_grad_(False)
    train("frozen", frozen)
    with paused():
        train("run", Pretrained(teacher=True), hooks=[pause_at(2)])
    train("run", Pretrained(teacher=True))
    assert curves("run") == curves("frozen")
    torch.testing.assert_close(weights("run"), weights("frozen"), rtol=0, atol=0)


def test_a_part_is_in_train_mode_inside_its_window_through_any_pause():
    parts = {"body": {"match": "body.*", "start_after": 1, "stop_after": 3}}
    assert train("whole", Pretrained(), components=parts).model.seen == [False, True, True, False]
    for step in (1, 2, 3):
        with paused():
            train("run", Pretrained(), hooks=[pause_at(step)], components=parts)
    train("run", Pretrained(), components=parts)
    assert_same("run", "whole")


def test_a_mode_that_a_hook_or_an_override_sets_holds():
    class Still(Pretrained):
        def train(self, mode=True):
            super().train(mode)
            self.body[2].eval()
            return self

    assert (
        train("override", Still(), components={"body": {"match": "body.*", "start_after": 1}}).model.seen
        == [False] * 4
    )
    rest = Calls(before_fit=lambda trainer: trainer.model.body.eval())
    assert train("hook", Pretrained(), hooks=[rest], eval={"every": 1}).model.seen == [False] * 4


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        return square(model, batch) * self.scale


class Plain:
    def __init__(self):
        self.scale = torch.ones((), requires_grad=True)

    def __call__(self, model, batch):
        return square(model, batch) * self.scale


class Uncertain:
    """Its weights are a plain tensor, in an object of its own."""

    def __init__(self):
        self.balance = SimpleNamespace(log_variances=torch.zeros(2, requires_grad=True))

    def __call__(self, model, batch):
        return (square(model, batch) * self.balance.log_variances.exp()).sum()


class Holding(Hook):
    """Through the trainer it could reach every hook's weights, which are not its own."""

    def before_fit(self, trainer):
        self.trainer = trainer

    def __call__(self, model, batch):
        return square(model, batch)


def closure():
    heads = [nn.Linear(1, 1)]
    return lambda model, batch: heads[0](model(batch)).mean()


def bound():
    return partial(
        lambda model, batch, scale: square(model, batch) * scale, scale=nn.Parameter(torch.ones(()))
    )


@pytest.mark.parametrize("make", [Weighted, Plain, Uncertain, closure, bound])
def test_a_weight_that_the_task_holds_and_nothing_trains_is_refused(make):
    with pytest.raises(InputError, match=r"depends on task\..*Make each weight a parameter of the model"):
        train("run", layers(), make())


def test_so_is_a_hooks_weight_and_a_layer_in_a_plain_list():
    class Gate(Hook):
        def before_fit(self, trainer):
            self.gain = nn.Parameter(torch.ones(()))
            trainer.model.register_forward_hook(lambda _, inputs, output: output * self.gain)

    with pytest.raises(InputError, match=r"depends on hooks\.Gate\.gain"):
        train("hook", layers(), hooks=[Gate()])
    with pytest.raises(InputError, match=r"depends on hooks\.Gate\.gain"):
        train("held", layers(), Holding(), hooks=[Gate()])
    model = layers()
    model.heads = [nn.Linear(1, 1)]
    with pytest.raises(InputError, match=r"depends on model\.heads\.0\.bias"):
        train("list", model, lambda model, batch: model.heads[0](model(batch)).mean())


@pytest.mark.parametrize("shape", [X.shape, (-1,)])
def test_points_that_a_loss_differentiates_by_are_no_weights(shape):
    points = X.reshape(shape).clone().requires_grad_()

    def slope(model, batch):
        values = model(points.view_as(X))
        gradient = torch.autograd.grad(values.sum(), points, create_graph=True)[0]
        return gradient.square().mean() + values.mean()

    assert fit("run", layers(), Data(X), slope).state.step == 10


def test_teachers_and_weights_that_the_task_trains_itself_are_accepted():
    class Distil(Weighted, Hook):
        def __init__(self):
            super().__init__()
            self.teacher = layers()
            square(self.teacher, X).backward()  # as its own training left it
            self.judge = nn.Linear(1, 1).eval()
            self.optimizer = torch.optim.SGD([self.scale], lr=0.1)

        def forward(self, model, batch):
            with torch.no_grad():
                target = self.teacher(batch) + 1
            return self.judge(model(batch) - target).square().mean() * self.scale

        def after_step(self, trainer):
            self.optimizer.step()

    assert train("run", layers(), Distil()).task.scale < 1


def test_the_average_has_the_norms_statistics_and_hands_them_on():
    def attempt(run, *pauses):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        hooks = [EMA(0.5, warmup=0), Calls(after_step=lambda trainer: note(trainer.model)), pause_at(*pauses)]
        expected = {key: value.clone() for key, value in model.state_dict().items()}

        def note(live):
            for key, value in live.state_dict().items():
                expected[key] = (expected[key] + value) / 2 if value.is_floating_point() else value

        train(run, model, hooks=hooks, lr=0.3, eval={"every": None})
        model.load_state_dict(expected)
        return model.eval()

    average = attempt("whole")
    assert curves("whole")["val/loss"][4] == pytest.approx(square(average, X).item(), rel=1e-5)
    torch.testing.assert_close(Run("whole").weights(), average.state_dict())
    with paused():
        attempt("run", 2)
    attempt("run")
    assert_same("run", "whole")


def test_a_runs_model_has_the_averaged_statistics_that_were_scored(project):
    project.train("run", "model.batch_norm=true", "hooks=[ema]", "lr=0.1")
    batch = torch.utils.data.default_collate([mine.data().val[index] for index in range(5)])
    loss = mine.task(Run("run").model(), batch)
    assert (loss.total / loss.count).item() == pytest.approx(record("run")["best"]["value"], rel=1e-5)
