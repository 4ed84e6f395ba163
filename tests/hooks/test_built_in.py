import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, Hook, InputError, Loss, Trainer
from onward.hooks.early_stopping import EarlyStopping
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from onward.hooks.profile import Profile
from onward.hooks.samples import Samples
from onward.hooks.system import System
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from onward.recipes.text import text

X = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3)
POINTS = TensorDataset(X, X.sum(1, keepdim=True).sin())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def fit(folder, hooks, model=None, data=None, task=squared_error, **settings):
    """The journal, as {name: {step: value}}."""
    settings = {"duration": 8, "batch_size": 8, "lr": 0.05, "precision": "fp64", "device": "cpu", **settings}
    place = {"run": {"dir": str(folder)}, "mlflow": {"live": False}, "log": {"every": 1}}
    Trainer(model or network(), data or Data(POINTS, POINTS), task, hooks=hooks, **place, **settings).fit()
    curves = {}
    for record in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        for name, value in record["metrics"].items():
            curves.setdefault(name, {})[record["step"]] = value
    return curves


class Watch(Hook):
    def __init__(self):
        self.models = []

    def before_fit(self, trainer):
        self.after_step(trainer)

    def after_step(self, trainer):
        self.models.append(copy.deepcopy(trainer.model))


class Crash(Hook):
    def __init__(self, step):
        self.step = step

    def before_step(self, trainer):
        if trainer.state.step == self.step:
            raise ZeroDivisionError


@pytest.mark.parametrize(("warmup", "every", "decays"), [(0, 1, [0.7] * 8), (1, 2, [1 / 2, 2 / 3, 0.7, 0.7])])
def test_evaluation_uses_the_moving_average_and_training_does_not(tmp_path, warmup, every, decays):
    watch, model = Watch(), network()
    curves = fit(tmp_path / "ema", [EMA(0.7, warmup, every), watch], model)
    average, *later = watch.models[::every]
    for decay, current in zip(decays, later, strict=True):
        for mean, weight in zip(average.parameters(), current.parameters(), strict=True):
            mean.data = decay * mean.data + (1 - decay) * weight.data
    assert curves["val/loss"][8] == pytest.approx(squared_error(average, POINTS.tensors).item(), abs=1e-12)
    assert curves["train/loss"] == fit(tmp_path / "plain", [])["train/loss"]


def test_another_hook_sees_the_same_average_before_or_after_the_ema_hook(tmp_path):
    class Peek(Hook):
        def after_step(self, trainer):
            with trainer.evaluating():
                trainer.log({"peek": trainer.model(X).sum()})

    assert fit(tmp_path / "a", [Peek(), EMA(0.5)])["peek"] == fit(tmp_path / "b", [EMA(0.5), Peek()])["peek"]


class Scripted(Hook):
    """A task whose `val/score` follows a list."""

    def __init__(self, scores):
        self.scores = scores

    def before_fit(self, trainer):
        self.trainer = trainer

    def __call__(self, model, batch):
        return Loss(squared_error(model, batch), 1, {"score": self.scores[self.trainer.state.step - 1]})


@pytest.mark.parametrize(
    ("scores", "mode", "min_delta", "last"),
    [
        ([5, 6, 4, 4, 4.5, 1, 1, 1], "min", 0, 5),
        ([5, 6, 4, 4, 4.5, 1, 1, 1], "max", 0, 4),
        ([5, 4.9, 4.8, 4, 3, 2, 1, 0], "min", 0.5, 3),
        ([float("nan"), 5, 4, float("nan"), 3, 2, 1, 0], "min", 0, 8),
    ],
)
def test_early_stopping_waits_out_its_patience_across_a_resume(tmp_path, scores, mode, min_delta, last):
    def attempt(crash):
        hooks = [EarlyStopping(2, min_delta), Crash(crash)]
        watched = {"every": 1, "metric": "val/score", "mode": mode}
        return fit(tmp_path, hooks, task=Scripted(scores), eval=watched, checkpoint={"every": 1})

    with pytest.raises(ZeroDivisionError):
        attempt(last - 1)
    assert max(attempt(None)["train/loss"]) == last


@pytest.mark.parametrize(
    ("hook", "message"),
    [(EarlyStopping(), "validation set"), (Samples(), "tokenizer"), (System("often"), "span")],
)
def test_a_hook_that_cannot_work_is_refused(tmp_path, hook, message):
    with pytest.raises(InputError, match=message):
        fit(tmp_path / "run", [hook], data=Data(POINTS))


def test_layer_norms_are_those_of_the_unclipped_gradient_at_the_update_s_step(tmp_path):
    watch = Watch()
    curves = fit(tmp_path, [GradNorms(every=4), watch], clip_norm=1e-3)
    for step in (4, 8):
        model = watch.models[step - 1]
        for layer in (0, 2):
            grads = torch.autograd.grad(squared_error(model, POINTS.tensors), list(model[layer].parameters()))
            expected = torch.cat([grad.flatten() for grad in grads]).norm().item()
            assert curves[f"grad_norm/{layer}"].pop(step) == pytest.approx(expected)
    assert curves["grad_norm/0"] == {}


@pytest.mark.parametrize(("after", "last"), [(0, 3), (2, 5), (6, 8)])
def test_the_profile_covers_its_window_once(tmp_path, after, last):
    fit(tmp_path, [Profile(after, updates=3)])
    trace, table = sorted((tmp_path / "media").iterdir())
    assert trace.name == f"profile_step_{last:08d}_rank_0.json"
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("aten::tanh_backward") == last - after
    assert "Self CPU" in table.read_text()


def test_system_metrics_are_this_process_s(tmp_path):
    curves = fit(tmp_path, [System(every=4)])
    assert list(curves["system/cpu_percent"]) == [4, 8]
    assert 50 < curves["system/process_memory_mb"][8] < 50_000


def test_every_hook_resumes_to_the_same_curves_weights_and_samples(tmp_path):
    (tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 8)

    def attempt(name, crash):
        torch.manual_seed(0)
        data = text(tmp_path / "a.txt", context=8)
        model = GPT(data.info["vocab_size"], 8, 1, 2, 8, dropout=0.1)
        hooks = [EMA(0.9, every=2), EarlyStopping(9), GradNorms(1, 2), Samples(2, "the ", 10), Crash(crash)]
        often = {"checkpoint": {"every": 3}, "eval": {"every": 2}}
        curves = fit(tmp_path / name, hooks, model, data, NextToken(0), **often)
        texts = [file.read_text() for file in sorted((tmp_path / name / "media").rglob("*.txt"))]
        steady = {key: curve for key, curve in curves.items() if not key.startswith(("speed/", "system/"))}
        return steady, texts, [weight.tolist() for weight in model.parameters()]

    with pytest.raises(ZeroDivisionError):
        attempt("broken", 5)
    curves, texts, _ = unbroken = attempt("unbroken", None)
    assert attempt("broken", None) == unbroken
    assert [(sample[:4], len(sample)) for sample in texts] == [("the ", 14)] * 4
    assert "grad_norm/blocks.0" in curves
