import pytest

from support import assert_same, curves, record

pytestmark = pytest.mark.gpu

STEADY = ["model.dropout=0", "batch_size=22", "optimizer=sgd", "data.noise=0"]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp64", 1e-6), ("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.02)]
)
def test_each_precision_follows_float64_on_the_cpu(project, device, precision, tolerance):
    project.train("exact", *STEADY, "precision=fp64")
    project.train("run", *STEADY, f"precision={precision}", "device=auto")
    assert record(project / "run")["attempts"][0]["device"].startswith(device)
    assert curves(project / "run")["train/loss"] == pytest.approx(
        curves(project / "exact")["train/loss"], rel=tolerance
    )


@pytest.mark.parametrize(
    ("ranks", "words"), [(2, "strategy=ddp"), (2, "strategy=fsdp memory.blocks=blocks.*")]
)
def test_several_ranks_equal_one_in_float64(project, launch, device, ranks, words):
    shared = ["precision=fp64", "micro_batch_size=2", "clip_norm=0.1", f"device={device}"]
    launch(1, "one", *shared)
    launch(ranks, "several", *shared, *words.split())
    assert_same(project / "several", project / "one", tolerance=1e-9)


def test_a_run_goes_from_the_device_to_the_cpu_and_back(project, launch, device):
    words = [*STEADY, "precision=fp64", "hooks=[trouble,ema]"]
    launch(1, "unbroken", *words)
    words.append("hooks.trouble.at={step3:TERM,step6:TERM}")
    launch(1, "moved", *words, f"device={device}", code=143)
    project.onward("resume", "moved", "device=cpu", code=143)
    project.onward("resume", "moved", f"device={device}")
    assert_same(project / "moved", project / "unbroken", tolerance=1e-9)


def test_a_trained_gpt_is_scored_sampled_and_exported(project, device):
    words = ["duration=6", "eval.batches=2", "data.context=32", "batch_size=4", "hooks=[system,grad_norms]"]
    project.onward("train", "run.dir=run", "mlflow.live=false", f"device={device}", *words)
    score = curves(project / "run")["val/loss"][6]
    assert f"{score:.3f}"[:-1] in project.onward("eval", "run").text
    assert project.onward("sample", "run").out.strip()
    project.onward("export", "run", "weights.safetensors")
    assert (project / "weights.safetensors").stat().st_size > 400_000
