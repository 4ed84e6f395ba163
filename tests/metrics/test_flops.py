"""Tokens and FLOPs, against closed forms. The CPU is given a peak, so that it has an MFU."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from onward import Data, Loss
from onward.backend import operators
from onward.metrics import flops
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from support import assert_same, curves
from support.training import Calls, fit, pause_at, paused

LAYERS, WIDTH, CONTEXT, VOCABULARY = 2, 16, 12, 30
MATRICES = LAYERS * 12 * WIDTH**2 + VOCABULARY * WIDTH
ATTENTION = 12 * LAYERS * WIDTH * CONTEXT
PER_TOKEN = 6 * MATRICES + ATTENTION
PEAK = 1e9


@pytest.fixture
def known_peak(monkeypatch):
    monkeypatch.setattr(flops, "peak", lambda *_: PEAK)


@pytest.fixture
def quick_compiler(monkeypatch):
    """It makes Inductor's graphs, and builds no kernels for them."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))


def gpt(**options):
    torch.manual_seed(0)
    return GPT(VOCABULARY, CONTEXT, LAYERS, heads=2, width=WIDTH, **options)


def fit_gpt(run, model=None, task=None, **settings):
    tokens = torch.randint(VOCABULARY, (40, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    data = Data(torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:]))
    return fit(run, model or gpt(), data, task or NextToken(0), **{"duration": 3, **settings})


def records(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["metrics"] for line in lines if "speed/step_time" in line]


def counted(run, peak=PEAK):
    """FLOPs a token, from the first record that has an MFU, which is not yet smoothed."""
    metrics = next(each for each in records(run) if "speed/mfu" in each)
    return pytest.approx(metrics["speed/mfu"] * peak * metrics["speed/step_time"] / (4 * CONTEXT))


def count(function):
    found = flops.FlopCount()
    with found.watching():
        function()
    assert found.error is None
    return found.total


@pytest.mark.parametrize(
    ("compiled", "recompute", "dropout"),  # with dropout, the CPU's attention is not fused
    [
        *((False, recompute, dropout) for recompute in (False, True) for dropout in (0, 0.1)),
        pytest.param(True, False, 0, marks=pytest.mark.slow),
        pytest.param(True, True, 0.1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.exhaustive
def test_a_gpt_has_the_closed_form_and_the_bits_of_a_run_that_counts_nothing(
    monkeypatch, compiled, recompute, dropout
):
    settings = {"compile": compiled, "memory": {"recompute": recompute}, "micro_batch_size": 2}
    torch._dynamo.reset()
    fit_gpt("unknown", gpt(dropout=dropout, bias=True), **settings)
    assert not any("speed/mfu" in each for each in records("unknown"))
    monkeypatch.setattr(flops, "peak", lambda *_: PEAK)
    strict = Calls(after_step=lambda _: torch.compiler.set_stance("fail_on_recompile"))
    with torch.compiler.set_stance("default"):
        fit_gpt("known", gpt(dropout=dropout, bias=True), hooks=[strict], **settings)
    assert counted("known") == PER_TOKEN
    assert_same("known", "unknown")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frozen_weights_need_no_gradient(known_peak, quick_compiler, compiled):
    model = gpt(tied=False)
    model.blocks.requires_grad_(False)
    fit_gpt("through", model, memory={"recompute": True}, compile=compiled)
    assert counted("through") == PER_TOKEN - 2 * LAYERS * 12 * WIDTH**2
    model = gpt(tied=False)
    model.requires_grad_(False).head.requires_grad_(True)
    fit_gpt("head", model, compile=compiled)
    assert counted("head") == PER_TOKEN / 3 + 2 * VOCABULARY * WIDTH


@pytest.mark.slow
def test_what_runs_outside_a_compiled_graph_is_counted_too(known_peak, quick_compiler):
    model = gpt()
    model.blocks[0].forward = torch.compiler.disable(model.blocks[0].forward, recursive=False)
    fit_gpt("run", model, compile=True)
    assert counted("run") == PER_TOKEN


def test_the_model_is_called_no_more_and_a_dropped_batch_or_the_optimizer_is_not_counted(known_peak, capsys):
    calls = []

    def task(model, batch):
        calls.append(len(batch[0]))
        loss = NextToken(0)(model, batch)
        return Loss(loss.total * (torch.nan if len(calls) == 2 else 1), loss.count)

    square = torch.ones(64, 64)
    fit_gpt("run", task=task, hooks=[Calls(before_update=lambda _: square @ square)], precision="bf16")
    assert calls == [4] * 4
    assert counted("run") == PER_TOKEN
    assert " | 144 tokens | " in (out := capsys.readouterr().out) and " tokens/s | MFU " in out


def test_the_flops_follow_the_length_of_a_batch_and_what_is_frozen(known_peak, monkeypatch):
    monkeypatch.setattr("onward.metrics.timing._smooth", lambda latest, _: latest)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7))
    data = Data([torch.ones(length, 3) for length in range(1, 6)], order=lambda *_: range(5))
    freeze = Calls(after_step=lambda trainer: trainer.state.step == 3 and model[0].requires_grad_(False))
    fit("run", model, data, lambda model, x: model(x).sum(), [freeze], batch_size=1, duration=5)
    found = [each.get("speed/mfu", 0) * PEAK * each["speed/step_time"] for each in records("run")]
    assert found == pytest.approx([0, 2 * 270, 3 * 270, 4 * 170, 5 * 170])


def test_what_cannot_be_counted_costs_only_the_mfu(known_peak, monkeypatch, capsys):
    monkeypatch.setattr(flops, "_attention", lambda *_: 1 / 0)
    assert fit_gpt("run").state.step == 3
    assert not any("speed/mfu" in each for each in records("run"))
    assert capsys.readouterr().err.count("speed/mfu is not logged") == 1


@pytest.mark.parametrize(
    "strategy", [[], pytest.param(["strategy=fsdp", "memory.blocks=blocks.*"], marks=pytest.mark.slow)]
)
def test_two_ranks_count_the_work_and_the_peak_of_both(project, strategy):
    (project / "text.py").write_text(
        "import torch, onward\n"
        "from onward.metrics import flops\n"
        f"flops.peak = lambda *_: {PEAK}\n"
        "def data():\n"
        f"    tokens = torch.zeros(16, {CONTEXT}, dtype=torch.int64)\n"
        "    return onward.Data(torch.utils.data.TensorDataset(tokens, tokens))\n"
    )
    shape = f"vocab_size:{VOCABULARY},context:{CONTEXT},layers:{LAYERS},heads:2,width:{WIDTH}"
    words = ["data._target_=text.data", "model=gpt", f"model={{{shape}}}", "task=next_token"]
    project.ranks(2, "run", *words, "batch_size=4", "duration=3", "log.every=1", *strategy)
    assert counted("run", 2 * PEAK) == PER_TOKEN
    assert curves("run")["train/tokens"] == {step: step * 4 * CONTEXT for step in (1, 2, 3)}


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_grouped_convolution(kind):
    layer = kind(4, 6, 3, padding=1, groups=2)
    x = torch.randn(5, 4, 8, 8)
    forward = 2 * 5 * 8 * 8 * layer.weight.numel()
    assert count(lambda: layer(x).sum().backward()) == 2 * forward
    assert count(lambda: layer(x.requires_grad_()).sum().backward()) == 3 * forward


def test_counting_and_deterministic_attention_share_an_operator():
    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    with operators.strictly(["_scaled_dot_product_flash_attention_for_cpu_backward"]):
        for _ in range(2):
            found = count(lambda: nn.functional.scaled_dot_product_attention(x, x, x).sum().backward())
            assert found == 12 * 16 * 4 * 4


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_a_gpt_has_the_closed_form_and_its_bits(monkeypatch, compiled):
    for run, peak in {"unknown": None, "known": PEAK}.items():
        monkeypatch.setattr(flops, "peak", lambda *_, peak=peak: peak)
        fit_gpt(run, device="cuda", precision="bf16", compile=compiled)
    assert counted("known") == PER_TOKEN
    assert_same("known", "unknown")


@pytest.mark.gpu
def test_on_a_gpu_an_lstm_is_counted():
    layer = nn.LSTM(3, 5).cuda()
    x = torch.randn(7, 2, 3, device="cuda")
    assert count(lambda: layer(x)[0].sum().backward()) == 6 * 14 * 4 * 5 * (3 + 5)


def test_a_peak_is_known_only_for_a_whole_listed_gpu_in_half_precision():
    known = {
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H100 NVL": 835,
        "NVIDIA H200": 989,
        "AMD Instinct MI300X": 1300,
    }
    for name, peak in known.items():
        assert flops.peak(f"cuda ({name})", "bf16") == peak * 1e12
        assert flops.peak(f"cuda ({name})", "fp32") is None
    for name in ("NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA GB200", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"):
        assert flops.peak(f"cuda ({name})", "bf16") is None


def test_tokens_are_a_curve_that_survives_a_pause_and_a_total_that_equals_the_samples():
    data = Data(torch.tensor([[3.0], [0.5], [0.5], [0.5], [0.5], [2.0]]), order=lambda *_: range(6))

    def train(run, *hooks):
        torch.manual_seed(0)
        task = lambda model, x: Loss(model(x).sum(), x.sum())  # noqa: E731
        fit(run, nn.Linear(1, 1), data, task, hooks, batch_size=1, duration=6)

    train("unbroken", pause_at())
    with paused():
        train("broken", pause_at(4))
    train("broken", pause_at(4))
    assert list(curves("broken")["train/tokens"].values()) == [3, 3.5, 4, 4.5, 5, 7]
    assert_same("broken", "unbroken")
    first = records("broken")[0]
    assert first["speed/tokens_per_second"] == pytest.approx(3 / first["speed/step_time"])


def test_a_task_without_tokens_shows_none_and_a_users_own_curve_stands(capsys):
    fit("samples", duration=2, task=lambda model, batch: model(batch["x"]).sum())
    assert "tokens" not in Path("samples/metrics.jsonl").read_text()
    assert " tokens" not in capsys.readouterr().out
    own = {"train/tokens": 7, "speed/tokens_per_second": 8}
    fit_gpt("own", hooks=[Calls(after_step=lambda trainer: trainer.log(own))])
    assert all(own.items() <= each.items() for each in records("own"))
