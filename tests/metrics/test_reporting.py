"""Means, small numbers, figures, and which way a metric is best."""

import pytest
import torch
from PIL import Image

from onward import Data, Loss
from support import curves, weights
from support.training import Calls, fit


def test_means_are_weighed_by_their_counts():
    x = torch.arange(7.0)[:, None]

    def task(model, batch):
        metrics = {"high": (batch > 3).float().mean(), "plain": 0.5, "pair": (batch.sum(), 2 * len(batch))}
        return Loss.mean((model(batch) - 1).square().mean(), len(batch), metrics)

    model = torch.nn.Linear(1, 1)
    start = {key: value.clone().requires_grad_() for key, value in model.state_dict().items()}
    (x * start["weight"] + start["bias"] - 1).square().mean().backward()
    plain = {"optimizer": torch.optim.SGD, "scheduler": "constant", "clip_norm": None}
    fit("run", model, Data(x, x), task, batch_size=7, micro_batch_size=3, duration=1, **plain)
    torch.testing.assert_close(weights("run"), {key: each - 0.01 * each.grad for key, each in start.items()})
    for split in ("train", "val"):
        found = [curves("run")[f"{split}/{name}"][1] for name in ("high", "plain", "pair")]
        assert found == pytest.approx([3 / 7, 0.5, 1.5])


def test_a_tiny_loss_is_shown_and_a_doubtful_mode_is_warned_of(capsys):
    def task(model, batch):
        return Loss.mean(model(batch["x"]).sum() * 0 + 3e-6, 1, {"accuracy": 0.25})

    fit("run", task=task, duration=1, eval={"metric": "val/accuracy", "mode": "min"})
    out, err = capsys.readouterr()
    assert "| loss 3.00e-06" in out and "val/loss 3.00e-06 | val/accuracy 0.2500" in out
    assert err.count("set eval.mode=max") == 1


def test_a_figure_or_its_axes_is_logged_as_an_image():
    figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(2, 1), dpi=50, facecolor="red")
    values = {"figure": figure, "axes": figure.subplots()}
    fit("run", hooks=[Calls(after_step=lambda trainer: trainer.log(values))], duration=1)
    for name in values:
        with Image.open(f"run/media/{name}/step_00000001.png") as image:
            assert (image.size, image.getpixel((0, 0))[:3]) == ((100, 50), (255, 0, 0))
