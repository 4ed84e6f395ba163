"""The recipes as a user meets them: composed from conf/ and run by the command line."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onward.config.composing import Composer
from onward.train import from_config

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def files():
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    (np.arange(3000, dtype="<u2") % 50).tofile("a.bin")
    for index in range(6):
        Path(f"pets/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), index).save(f"pets/{index % 2}/{index}.png")


@pytest.mark.parametrize(
    "line",
    [
        "hooks=[ema,early_stopping,profile,samples,grad_norms,system]",
        "experiment=shakespeare data.path=a.txt",
        "experiment=shakespeare_fast data.path=a.txt",
        "experiment=shakespeare_gpu data.path=a.txt",
        "data=tokens data.path=a.bin",
        "model=cnn data=image_folder task=classify data.path=pets",
        "model=mlp data=image_folder task=classify data.path=pets",
    ],
)
def test_each_option_builds_and_starts_near_a_uniform_guess(files, line):
    composer = Composer()
    config = composer.compose([composer.reader.parse(word) for word in line.split()]).config
    data = from_config.build_data(config, from_config.Origin(0))
    model, task = from_config.build_model(config, 0, data.info), from_config.build_task(config, 0)
    assert len(from_config.build_hooks(config, 0)) == (6 if "hooks" in line else 0)
    loss = task(model.eval(), data.collate(data.train.__getitems__([0, 1])))
    choices = data.info.get("vocab_size") or data.info["num_classes"]
    assert (loss.total / loss.count).item() == pytest.approx(np.log(choices), abs=0.5)


def train(project, *overrides):
    """The last value of each metric."""
    project.onward("train", "run.dir=out", "mlflow.live=false", *overrides)
    records = map(json.loads, (project / "out/metrics.jsonl").read_text().splitlines())
    return {name: value for record in records for name, value in record["metrics"].items()}


def test_the_gan_example_learns_the_ring(project):
    shutil.copytree(CHECKOUT / "docs/examples/gan", project.path, dirs_exist_ok=True)
    last = train(project, "experiment=gan", "duration=750")
    assert last["train/loss"] == pytest.approx(
        last["train/discriminator_loss"] + last["train/generator_loss"]
    )
    assert last["lr/discriminator"] == pytest.approx(5 * last["lr/generator"])
    picture = np.asarray(Image.open(max((project / "out/media/points").iterdir())), float)
    x, y = np.meshgrid(*[np.linspace(-3, 3, 96)] * 2)
    on_ring = picture * (abs(np.hypot(x, y) - 2) < 0.4)
    assert on_ring.sum() > 0.7 * picture.sum()
    assert min(on_ring[side].sum() for side in (x < 0, x > 0, y < 0, y > 0)) > 0.25 * on_ring.sum()


@pytest.mark.skipif(
    not os.path.isdir("/usr/share/datasets/fashion-mnist"), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist_learns_within_eighty_updates(project):
    assert train(project, "experiment=fashion_mnist", "duration=80", "eval.batches=10")["val/accuracy"] > 0.7


def test_the_manual_s_hook_stops_the_default_job_which_ends_with_a_sample(project, files):
    example = (CHECKOUT / "docs/hooks.md").read_text().split("```python\n")[1].split("```")[0]
    (project / "manual.py").write_text(example)
    hook = ["+hooks.target._target_=manual.Target", "+hooks.target.loss=9"]
    job = ["data.path=a.txt", "eval.every=2", "task.sample_tokens=20", "mlflow.live=false"]
    shown = project.onward("train", *job, *hook).out
    assert "step 4: the target is reached" in shown
    assert "A sample from the model" in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data.path=a.txt model.context=8", "takes 8 at most"),
        ("data.path=pets data=image_folder", "model=gpt needs a vocabulary"),
        ("data.path=pets data=image_folder model=mlp task=classify model.num_classes=5", "the data has 2"),
        ("data.path=a.txt hooks=[samples] hooks.samples.prompt=Z", "never had 'Z'"),
        ("experiment=shakespeare", "data.path"),
    ],
)
def test_parts_that_do_not_fit_are_refused_and_leave_no_run(project, files, line, message):
    refusal = project.onward("train", "run.dir=out", "mlflow.live=false", *line.split(), code=2).err
    assert message in refusal
    assert "Traceback" not in refusal
    assert not (project / "out").exists()
