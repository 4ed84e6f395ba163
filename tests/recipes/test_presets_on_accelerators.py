"""Every preset through the commands, on the simulated accelerator and on CUDA."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import ROOT, assert_same, curves, presets, record, simulated, weights
from support.commands import fork_with_transformers

pytestmark = [pytest.mark.needs_torch("2.10"), pytest.mark.xdist_group("accelerators")]

QUICK = {("default", 1), ("fashion_mnist", 1), ("lora", 2)}
EXHAUSTIVE = [("dpo", 1), ("dpo", 2), ("classify_text", 2)]
QUICK_WAITS = {("pretrain", 1, 2), ("finetune_chat", 1, 2)}


def cases(*values, quick):
    """On each device."""
    speed = [] if quick else [pytest.mark.slow]
    speed += [pytest.mark.exhaustive] * (values in EXHAUSTIVE)
    return [pytest.param("sim", *values, marks=speed), pytest.param("cuda", *values, marks=pytest.mark.gpu)]


@pytest.fixture
def env(project, device, monkeypatch):
    presets.write_files(project.path)
    if device == "cuda":  # the server's imports may start it, and no fork could then use it
        return {}
    fork_with_transformers(monkeypatch)
    return simulated.ENVIRONMENT


@pytest.fixture
def start(project, env):
    return lambda ranks, *words: project.start_ranks(
        ranks, *words, env=env, env_of=presets.sharing_gpus(ranks)
    )


def finish(started, code=0):
    """What rank 0 has printed."""
    results = [each.wait(None) for each in started]
    assert {each.code for each in results} == {code}, "\n".join(each.text for each in results)
    return results[0].out


def assert_resumes_exactly(project, start, device, ranks, job):
    job = ["train", *job, "+hooks.trouble._target_=mine.Trouble", "log.every=1", "eval.every=2"]
    unbroken = start(ranks, *job, "run.dir=unbroken")
    finish(start(ranks, *job, "run.dir=run", "+hooks.trouble.at={step3:TERM}"), 143)
    finish(start(ranks, "resume", "run"))
    finish(unbroken)
    assert [each["device"].split()[0] for each in record(project / "run")["attempts"]] == [device] * 2
    assert_same(project / "run", project / "unbroken")


def test_no_preset_is_left_out():
    covered = {*presets.JOBS, "lightning"}  # which has no model or data, and is in lightning/test_task.py
    assert {each.stem for each in (ROOT / "conf/experiment").iterdir()} <= covered


@pytest.mark.parametrize(
    ("device", "name", "ranks"),
    [each for name in presets.JOBS for n in (1, 2) for each in cases(name, n, quick=(name, n) in QUICK)],
)
def test_a_preset_resumes_exactly_and_its_result_can_be_used(project, start, device, name, ranks):
    assert_resumes_exactly(project, start, device, ranks, presets.JOBS[name])
    last = "run", "--checkpoint", "latest"
    evaluating = start(ranks, "eval", *last, "--json")
    predicting = start(ranks, "predict", *last, "rows.jsonl")
    exporting = start(1, "export", *last, "model.safetensors")
    if name not in ("fashion_mnist", "classify_text"):
        assert finish(start(1, "sample", *last, "--prompt", "the", "--tokens", "8")).endswith("\n")
    assert json.loads(finish(evaluating))["val/loss"] == pytest.approx(curves(project / "run")["val/loss"][5])
    finish(predicting)
    rows = [json.loads(line) for line in (project / "rows.jsonl").read_text().splitlines()]
    assert len({row["index"] for row in rows}) == len(rows) > 1
    finish(exporting)
    torch.testing.assert_close(load_file("model.safetensors"), weights(project / "run"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "name", "ranks", "words"),
    [
        *cases("default", 2, "hooks=[ema,samples,grad_norms,system,early_stopping] workers=1", quick=False),
        *cases(
            "default",
            1,
            "precision=fp16 optimizer=muon memory.recompute=true model.layers=2 micro_batch_size=1",
            quick=False,
        ),
        *cases("pretrain", 1, "precision=fp64 data.separate=true", quick=False),
        *cases("lora", 1, "model.dtype=bfloat16 hooks=[ema] data.pack=false", quick=False),
        *cases("finetune_chat", 1, "model.name=experts", quick=False),
        *cases("finetune_chat", 2, "strategy=fsdp memory.blocks=model.layers.*", quick=False),
    ],
)
def test_a_preset_resumes_exactly_with_other_settings(project, start, device, name, ranks, words):
    assert_resumes_exactly(project, start, device, ranks, [*presets.JOBS[name], *words.split()])


@pytest.mark.parametrize("device", ["sim"])  # CUDA's turn is in tests/gpu/test_waits.py
@pytest.mark.parametrize(
    ("name", "ranks", "micro_batches"),
    [
        pytest.param(*case, marks=() if case in QUICK_WAITS else pytest.mark.slow)
        for case in presets.WAITS_COUNTED
    ],
)
def test_the_host_waits_for_the_device_once_in_an_update(project, env, name, ranks, micro_batches):
    waits = presets.waits(project, presets.JOBS[name], ranks, micro_batches, env)
    assert sum(waits.values()) == 1, waits


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim"])
def test_so_it_does_with_experts_and_their_auxiliary_loss(project, env):
    waits = presets.waits(project, [*presets.JOBS["finetune_chat"], "model.name=experts"], 1, 2, env)
    assert sum(waits.values()) == 1, waits


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim"])
def test_a_text_classifier_waits_besides_only_where_transformers_looks_for_padding(project, env):
    waits = presets.waits(project, presets.JOBS["classify_text"], 1, 2, env)
    assert sum(count for line, count in waits.items() if "masking_utils" not in line) == 1, waits
