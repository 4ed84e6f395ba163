"""The recipes as a user meets them: composed from conf/ and run by the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onward.job import building
from onward.job.composing import Composer

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
    data = building.build_data(config, 0, None)
    model, task = building.build_model(config, 0, data.info), building.build_task(config, 0)
    assert len(building.build_hooks(config, 0)) == (6 if "hooks" in line else 0)
    loss = task(model.eval(), data.collate(data.train.__getitems__([0, 1])))
    choices = data.info.get("vocab_size") or data.info["num_classes"]
    assert (loss.total / loss.count).item() == pytest.approx(np.log(choices), abs=0.5)


def train(folder, *overrides):
    """The last value of each metric."""
    command = [sys.executable, "-m", "onward", "train", "run.dir=out", "mlflow.live=false", *overrides]
    subprocess.run(command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
    records = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    return {name: value for record in records for name, value in record["metrics"].items()}


def test_the_gan_example_learns_the_ring(tmp_path):
    project = shutil.copytree(CHECKOUT / "docs/examples/gan", tmp_path / "gan")
    last = train(project, "experiment=gan", "duration=1500")
    assert last["lr/discriminator"] == pytest.approx(5 * last["lr/generator"])
    picture = np.asarray(Image.open(max((project / "out/media/points").iterdir())), float)
    x, y = np.meshgrid(*[np.linspace(-3, 3, 96)] * 2)
    on_ring = picture * (abs(np.hypot(x, y) - 2) < 0.4)
    assert on_ring.sum() > 0.7 * picture.sum()
    assert min(on_ring[side].sum() for side in (x < 0, x > 0, y < 0, y > 0)) > 0.25 * on_ring.sum()


@pytest.mark.skipif(
    not os.path.isdir("/usr/share/datasets/fashion-mnist"), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist_learns_within_eighty_updates(tmp_path):
    assert train(tmp_path, "experiment=fashion_mnist", "duration=80", "eval.batches=10")["val/accuracy"] > 0.7
