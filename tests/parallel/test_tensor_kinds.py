"""Tensors of every kind through a pause, the built-in hooks, an export and `init.path`, and the rules of precision."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, InputError, Run
from onward.cli import arguments
from onward.cli.results import export
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from onward.launch.ranks import reserved_port
from onward.model import precision
from support import assert_same, curves, weights
from support.layers import KINDS, Layer, Stack, around, mean_error, samples
from support.training import Calls, fit, pause_at, paused

SGD = {"optimizer": {"_target_": torch.optim.SGD, "momentum": 0.9}, "scheduler": "constant"}
DENSE = [kind for kind in KINDS if "sparse" not in kind]


def train(run, model, hooks=(), dtype=torch.float32, **settings):
    data = Data(TensorDataset(*samples(8, dtype)), TensorDataset(*samples(4, dtype, seed=1)))
    return fit(run, model, data, mean_error, hooks, **{"duration": 4, "eval": {"every": 2}, **settings})


def exported(*words):
    export(arguments.parse(["export", *words]))


def dense(state):
    return {name: each.to_dense() for name, each in state.items()}


@pytest.mark.parametrize(
    ("kinds", "dtype", "settings"),
    [
        (KINDS, torch.float32, {**SGD, "precision": "fp64", "clip_value": 0.01}),
        (DENSE, torch.bfloat16, {"precision": "bf16"}),
    ],
)
def test_every_kind_resumes_and_its_export_scores_what_the_run_did(kinds, dtype, settings):
    train("unbroken", Stack(kinds, dtype), [EMA(), GradNorms(1)], dtype, **settings)
    with paused():
        train("run", Stack(kinds, dtype), [EMA(), GradNorms(1), pause_at(3)], dtype, **settings)
    train("run", Stack(kinds, dtype), [ema := EMA(), GradNorms(1)], dtype, **settings)
    assert_same("run", "unbroken")
    logged = curves("run")
    layers = [curve[4] for name, curve in logged.items() if name.startswith("grad_norm/") and 4 in curve]
    assert torch.tensor(layers).norm().item() == pytest.approx(logged["train/grad_norm"][4], rel=1e-5)

    still = {**settings, "lr": 0, "duration": 1, "eval": {"at_start": True}}
    exported("run", "trained.safetensors", "--no-ema", "--checkpoint", "latest")
    start = {"path": "trained.safetensors"}
    model = train("trained", Stack(kinds, dtype), dtype=dtype, init=start, **still).model
    loaded = dense(dict(model.named_parameters()))
    torch.testing.assert_close(
        loaded, {key: weights("run")[key].to_dense() for key in loaded}, rtol=0, atol=0
    )
    exported("run", "ema.safetensors", "--checkpoint", "latest")
    for index, start in enumerate([{"path": "ema.safetensors"}, {"path": "run", "checkpoint": "latest"}]):
        train(scored := f"scored_{index}", Stack(kinds, dtype), dtype=dtype, init=start, **still)
        assert curves(scored)["val/loss"][0] == pytest.approx(logged["val/loss"][4], rel=1e-12)
        for name, average in ema.average.items():
            moved = ".running_" in name  # by that run's one update
            assert moved or torch.equal(weights(scored)[name].to_dense(), average.to_dense()), name


def test_a_checkpoints_own_weights_file_gives_complex_weights_and_real_ones_refuse_them():
    train("run", Stack(["complex"]), [EMA()], duration=1)
    path = "run/checkpoints/latest/model.safetensors"
    model = train("again", Stack(["complex"]), init={"path": path}, lr=0, duration=1).model
    torch.testing.assert_close(dict(model.state_dict()), weights("run"), rtol=0, atol=0)
    with pytest.raises(InputError, match="complex, not real"):
        train("real", Stack(["transposed"]), init={"path": "run"})


def test_an_export_holds_sparse_and_complex_tensors_under_the_models_keys():
    model = train("run", Stack(["sparse", "complex"]), duration=1, **SGD).model
    exported("run", "out.safetensors")
    torch.testing.assert_close(load_file("out.safetensors"), dense(model.state_dict()), rtol=0, atol=0)


def test_fp64_widens_complex_weights_and_buffers():
    model = Stack(["complex"])
    model.register_buffer("phase", torch.tensor([1j]))
    before = model.layers[0].weight.detach().clone()
    train("run", model, precision="fp64", lr=0, duration=1)
    torch.testing.assert_close(model.layers[0].weight.data, before.cdouble(), rtol=0, atol=0)
    assert model.phase.dtype == torch.complex128 and model.phase.item() == 1j


def one_update(model, task, **settings):
    fit(
        "run",
        model,
        Data(range(4)),
        task,
        optimizer="sgd",
        scheduler="constant",
        lr=1,
        duration=1,
        **settings,
    )


def test_a_huge_complex_gradient_has_its_true_norm():
    model = Layer(None, weight=torch.zeros(4, dtype=torch.cfloat))
    one_update(model, lambda model, batch: model.weight.imag.sum() * 1e30)
    torch.testing.assert_close(model.weight.data, torch.full((4,), -0.5j))


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_gradients_that_share_memory_are_added_up_and_clipped_once(micro_batch_size):
    model = Layer(None, a=torch.zeros(2), b=torch.zeros(2), c=torch.zeros(4))

    def task(model, batch):
        return ((torch.cat([model.a, model.b]).view(2, 2) + model.c.view(2, 2)) * torch.ones(2, 2)).sum()

    one_update(model, task, micro_batch_size=micro_batch_size)
    assert curves("run")["train/grad_norm"][1] == pytest.approx(8**0.5)
    torch.testing.assert_close(torch.cat(list(model.parameters())).data, torch.full((8,), -(8**-0.5)))


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_a_model_that_arrives_in_half_precision_trains_as_its_float32_copy_does(name):
    kinds = ["layer norm", "tied", "batch norm", "spectral norm"]
    half = Stack(kinds).to({"bf16": torch.bfloat16, "fp16": torch.float16}[name])
    wide = Stack(kinds)
    wide.load_state_dict(half.state_dict())
    for run, model in {"half": half, "wide": wide}.items():
        train(run, model, precision=name, lr=2e-5)
    assert_same("half", "wide")


def test_frozen_weights_stay_small_until_they_train():
    model = Stack(["scalar", "layer norm", "batch norm", "linear"], torch.bfloat16)
    model.layers.insert(3, around(nn.BatchNorm1d(4, affine=False).bfloat16()))
    model.layers[1:].requires_grad_(False)
    thaw = Calls(after_step=lambda trainer: trainer.model.layers[4].requires_grad_(True))
    train("run", model, [thaw], precision="bf16")
    assert {each.dtype for each in model.layers[1:4].parameters()} == {torch.bfloat16}
    assert model.head.weight.dtype == model.layers[0].gain.dtype == torch.float32
    assert {each.dtype for each in model.layers[4].parameters()} == {torch.float32}


def test_a_run_that_was_paused_with_half_weights_resumes_and_learns(monkeypatch):
    def attempt(*hooks):
        return train(
            "run", Stack(["layer norm", "batch norm"], torch.bfloat16), hooks, torch.bfloat16, **settings
        )

    settings = {"precision": "bf16", "lr": 2e-5}
    with monkeypatch.context() as patch, paused():
        patch.setattr(precision, "widen_trained", lambda *_: False)  # as in release 1
        attempt(EMA(), pause_at(2))
    gains = weights("run")["layers.0.inner.weight"]
    assert gains.dtype == torch.bfloat16 and (gains == 1).all()
    gains = attempt(EMA()).model.layers[0].inner.weight
    assert gains.dtype == torch.float32 and (gains != 1).all()


def test_two_rows_that_before_fit_sets_in_a_large_half_table_are_not_set_again():
    def attempt(run, *hooks):
        torch.manual_seed(0)
        table = nn.Embedding(20000, 64).bfloat16()
        model = Layer(lambda self, x, ids: self.table(ids)[:, :2], table=table)
        rows = Calls(before_fit=lambda trainer: table.weight.data[:2].fill_(0.25))
        train(run, model, [rows, *hooks], duration=6, eval={"every": None}, lr=0.1, **SGD)

    attempt("unbroken")
    with paused():
        attempt("run", pause_at(5))
    attempt("run")
    assert_same("run", "unbroken")
    assert (weights("run")["table.weight"][:2, :2] != 0.25).any()


def test_an_average_that_lacks_the_complex_weights_starts_them_from_the_models():
    class Released(EMA):
        def state_dict(self):
            return {
                "count": self.count,
                "average": {k: v for k, v in self.average.items() if not v.is_complex()},
            }

    with paused():
        train("run", Stack(["complex"]), {"ema": Released(), "pause": pause_at(3)})
    before = weights("run")["layers.0.weight"]
    ema = EMA(0.5, warmup=0)
    after = train("run", Stack(["complex"]), {"ema": ema}).model.layers[0].weight.data
    torch.testing.assert_close(ema.average["layers.0.weight"], (before + after) / 2)


@pytest.mark.slow
def test_on_two_ranks_each_kind_trains_as_on_one_or_is_refused():
    command = [sys.executable, str(Path(__file__).with_name("kinds_on_ranks.py"))]
    with reserved_port() as port:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        places = [{}, {**meeting, "RANK": "0"}, {**meeting, "RANK": "1"}]
        processes = [subprocess.Popen(command, env={**os.environ, **place}) for place in places]
        try:
            assert [each.wait() for each in processes] == [0, 0, 0]
        finally:
            for each in processes:
                each.kill()
    refused = {path.stem for path in Path().glob("*.refused")}
    assert refused == {"sparse_ddp", "sparse_fsdp", "sparse_gradient_fsdp"}
    for alone in Path().glob("*/alone"):
        for strategy in ("ddp", "fsdp"):
            if f"{alone.parent}_{strategy}" not in refused:
                run = alone.with_name(strategy)
                tolerance = 1e-4 if alone.parent.name == "half" else 1e-12
                torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=tolerance)
                for name, curve in curves(alone).items():
                    assert curves(run)[name] == pytest.approx(curve, rel=tolerance * 100), (run, name)


def test_an_export_that_would_lose_state_is_refused():
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"unit": "km"}

        def set_extra_state(self, state):
            pass

    fit("run", Scaled(1, 1), Data(torch.ones(4, 1)), lambda model, batch: model(batch).sum(), duration=1)
    with pytest.raises(InputError, match=r"_extra_state.*torch\.save"):
        exported("run", "model.safetensors")
    assert Run("run").weights()["_extra_state"] == {"unit": "km"}
