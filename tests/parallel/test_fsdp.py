"""FSDP and HSDP, as real processes over gloo. One process is the right answer."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from onward.launch.ranks import reserved_port
from support import assert_same, curves, weights

HSDP = ["strategy=hsdp", "memory.shard_ranks=2", "memory.blocks=blocks.*"]
HALF = [
    "plain fp16 batch_norm rotary",
    "lora lora_fp16 by_parts recompute late",
    "router spectral_norm recurrent encoder scalars",
]


def run_jobs(*names, alone=True):
    command = [sys.executable, str(Path(__file__).with_name("sharded_jobs.py")), *names]
    with ExitStack() as cleanup:
        port = cleanup.enter_context(reserved_port())
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        places = [{**meeting, "RANK": "0"}, {**meeting, "RANK": "1"}, *[{}] * alone]
        processes = [subprocess.Popen(command, env={**os.environ, **place}) for place in places]
        for each in processes:
            cleanup.callback(each.kill)
        assert {each.wait(600) for each in processes} == {0}


def assert_close_to_autocast(name):
    assert_same(f"{name}/paused", f"{name}/unbroken")
    found = curves(f"{name}/unbroken")
    for key in {"train/loss", "train/grad_norm", "val/loss", "probe"} & found.keys():
        # Statistics and power iterations are each rank's own, and one process sees all of the batch.
        own_buffers = name in ("batch_norm", "spectral_norm")
        assert found[key] == pytest.approx(curves(f"{name}/alone")[key], rel=0.1 if own_buffers else 0.02), (
            name
        )
    for key, value in weights(f"{name}/alone").items():
        if key.endswith(("weight", "bias", "scale", "gain", "frequencies")):
            torch.testing.assert_close(weights(f"{name}/unbroken")[key], value, rtol=0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("names", HALF)
@pytest.mark.exhaustive
def test_in_half_precision_each_model_trains_as_under_autocast_and_resumes(names):
    run_jobs(*names.split())
    for name in names.split():
        assert_close_to_autocast(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "compiled"])
@pytest.mark.exhaustive
def test_so_do_a_hugging_face_model_and_a_compiled_one(name):
    if name == "llama":
        pytest.importorskip("transformers")
    run_jobs(name)
    assert_close_to_autocast(name)


@pytest.mark.slow
def test_half_precision_gathers_half_the_bytes_reduces_in_float32_and_keeps_no_copy():
    run_jobs("traffic", alone=False)
    root = 12 * 16
    blocks = 2 * (16 * 16 + 3 * 16)
    # The update gathers the root once and the blocks twice. The evaluation gathers each once.
    gathered = 2 * root + 3 * blocks
    found = json.loads(Path("traffic.json").read_text())
    assert found["fp32"] == {"gathered": 4 * gathered, "reduced": 4 * (root + blocks), "held": 0}
    assert found["bf16"] == {**found["fp32"], "gathered": 2 * gathered}


@pytest.mark.slow
def test_scalars_train_as_in_one_process_and_misuse_is_refused():
    run_jobs("scalars_adamw", "scalars_foreach", "by_rank", "bypass")
    assert "sharded_jobs.py" in Path("bypass.refused").read_text()
    assert "same blocks" in Path("by_rank.refused").read_text()
    for name in ("scalars_adamw", "scalars_foreach"):
        assert_same(f"{name}/paused", f"{name}/unbroken")
        assert_same(f"{name}/unbroken", f"{name}/alone", 1e-9)
    assert weights("scalars_adamw/paused")["blocks.1.idle"].tolist() == 2


@pytest.mark.slow
@pytest.mark.needs_torch("2.13")
def test_ranks_whose_backward_passes_would_differ_are_refused():
    run_jobs("choosing", "choosing_all", "detaching")
    assert "0 * output.sum()" in Path("choosing.refused").read_text()
    assert_same("choosing_all/paused", "choosing_all/alone", 1e-9)
    assert "same blocks" in Path("detaching.refused").read_text()


@pytest.mark.slow
def test_a_gradient_penalty_through_a_sharded_block_is_refused():
    run_jobs("penalising", alone=False)
    assert "create_graph" in Path("penalising.refused").read_text()


@pytest.mark.slow
@pytest.mark.needs_torch("2.13")
def test_a_task_may_return_none_on_one_rank_without_calling_the_model():
    run_jobs("leaving_early")
    assert_same("leaving_early/paused", "leaving_early/unbroken")
    assert_same("leaving_early/unbroken", "leaving_early/alone", 1e-9)
    assert sum(curves("leaving_early/alone")["train/dropped_batches"].values()) > 1


@pytest.mark.slow
def test_a_part_of_a_block_that_is_called_on_its_own_is_named_as_the_cause(project):
    (project / "more.py").write_text(
        "def task(model, batch):\n    return model.blocks[0][0](model.stem(batch['x'])).sum()"
    )
    results = project.ranks(
        2, "run", "strategy=fsdp", "memory.blocks=blocks.*", "task._target_=more.task", code=1
    )
    assert "".join(each.err for each in results).count("called on its own") == 1


MORE = """
import torch, mine
from onward import Hook

class Net(mine.Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.scale = torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return super().forward(x) * self.scale

class Total(Hook):
    def before_fit(self, trainer):
        self.total = torch.zeros_like(trainer.model.head.weight)

    def after_step(self, trainer):
        self.total += trainer.model.head.weight.detach()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
"""
JOB = ["precision=fp64", "batch_size=7", "micro_batch_size=1", "clip_norm=0.1", "model._target_=more.Net"]
JOB += ["hooks=[trouble,ema]", "+hooks.total._target_=more.Total", "duration=6"]


def test_two_replicas_of_two_shards_equal_one_process_and_store_each_shard_once(project):
    (project / "more.py").write_text(MORE)
    project.train("one", *JOB)
    project.ranks(4, "four", *JOB, *HSDP)
    assert min(curves("one")["train/grad_norm"].values()) > 0.1
    assert_same("four", "one", 1e-9)
    saved = project / "four/checkpoints/latest"
    assert sorted(each.name for each in saved.glob("model.*")) == [f"model.rank{k}.safetensors" for k in "01"]
    assert not load_file(saved / "state.rank2.safetensors") and not load_file(
        saved / "state.rank3.safetensors"
    )
    project.onward("export", "four", "four.safetensors", "--checkpoint", "latest", "--no-ema")
    torch.testing.assert_close(load_file("four.safetensors"), weights("one"), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_hsdp_resumes_to_the_same_bits_and_on_any_layout(project):
    (project / "more.py").write_text(MORE)
    project.ranks(4, "unbroken", *JOB, *HSDP)
    for code in (143, 0):
        project.ranks(4, "paused", *JOB, *HSDP, "hooks.trouble.at={step3:TERM}", code=code)
    assert_same("paused", "unbroken")
    words = [*JOB, "hooks.trouble.at={step1:TERM,step2:TERM,step3:TERM,step4:TERM,step5:TERM}"]
    project.ranks(4, "moved", *words, *HSDP, code=143)
    project.ranks(3, "moved", *words, "strategy=fsdp", code=143)
    project.ranks(4, "moved", *words, *HSDP, code=143)
    project.train("moved", *words, *HSDP, code=143)
    project.ranks(2, "moved", *words, "strategy=hsdp", "memory.shard_ranks=1", code=143)
    project.ranks(4, "moved", *words, *HSDP)
    assert_same("moved", "unbroken", 1e-9)
    assert "val/loss" in project.onward("eval", "unbroken").out


@pytest.mark.slow
def test_hsdp_in_bf16_is_close_to_one_process_and_resumes_to_the_same_bits(project):
    (project / "more.py").write_text(MORE)
    words = [*JOB, "precision=bf16", "memory.recompute=true", *HSDP]
    project.train("one", *words)
    project.ranks(4, "unbroken", *words)
    for code in (143, 0):
        project.ranks(4, "paused", *words, "hooks.trouble.at={step3:TERM}", code=code)
    assert_same("paused", "unbroken")
    assert curves("paused")["train/loss"] == pytest.approx(curves("one")["train/loss"], rel=0.02)


def test_groups_that_do_not_divide_the_ranks_are_refused_at_launch(project):
    result = project.train("run", "launcher.ranks=6", "strategy=hsdp", "memory.shard_ranks=4", code=2)
    assert "memory.shard_ranks to 1, 2, 3 or 6" in result.err
    assert not (project / "run").exists()


OPTIMIZERS = """
import torch

class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def direction(self, gradient):
        return gradient.sign()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    each -= group["lr"] * self.direction(each.grad)

class Normalised(Signs):
    def direction(self, gradient):
        return gradient / gradient.norm().item()  # of a shard, that is this rank's part alone
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cause"),
    [("more.Signs", None), ("more.Normalised", "would differ"), ("torch.optim.LBFGS", "fails on them")],
)
def test_an_optimizer_trains_shards_as_it_does_the_whole_or_is_refused_at_the_start(project, target, cause):
    (project / "more.py").write_text(OPTIMIZERS)
    words = [f"optimizer._target_={target}", "precision=fp64", "duration=3", "micro_batch_size=2"]
    results = project.ranks(2, "two", *words, "strategy=fsdp", code=2 if cause else 0)
    text = "".join(each.text for each in results)
    if cause:
        assert cause in text and "strategy=ddp" in text and "Traceback" not in text and "step 1" not in text
    else:
        project.train("one", *words)
        assert_same("two", "one", 1e-9)
