"""`onward sample` writes with the weights that the run scored."""

import pytest


@pytest.mark.slow
def test_a_sample_comes_from_the_averaged_weights(project):
    (project / "fox.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    words = ["train", "experiment=shakespeare", "data.path=fox.txt", "data.context=8", "mlflow.live=false"]
    words += ["model.layers=1", "model.width=16", "scheduler.warmup=0"]
    project.onward(*words, "run.dir=run", "duration=10", "lr=0.05", "hooks=[ema]", "hooks.ema.warmup=0")
    project.onward("export", "run", "ema.safetensors", "--ema")
    project.onward(*words, "run.dir=average", "duration=1", "lr=0", "init.path=ema.safetensors")
    ours, expected = (project.onward("sample", run, "--tokens", 60).out for run in ("run", "average"))
    assert ours == expected
