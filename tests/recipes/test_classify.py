import math

import pytest
import torch
from torch import nn

from onward import InputError
from onward.recipes.classifiers import CNN, MLP
from onward.recipes.classify import Classify


def test_accuracy_is_a_count_and_labels_are_smoothed_only_in_training():
    batch = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0, 1])
    loss = Classify(0.5)(nn.Identity().eval(), batch)
    assert (loss.total.item(), loss.count, loss.metrics) == (
        pytest.approx(-math.log(0.32)),
        2,
        {"accuracy": 1},
    )
    smoothed = -0.75 * math.log(0.32) - 0.25 * math.log(0.12)
    assert Classify(0.5)(nn.Identity(), batch).total.item() == pytest.approx(smoothed)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MLP([1, 5, 5], 3), r"shape \[3, 7, 9\], but model.input_shape is \[1, 5, 5\]"),
        (CNN([1, 7, 9], 3), "model.input_shape"),
        (CNN([3, 7, 9], 2), "labels from 0 to 2, but the model has 2 classes"),
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), "784 features"),
        (nn.Conv2d(1, 3, 3), "1 channels"),
        (nn.Identity(), "logits of shape"),
    ],
)
def test_a_model_that_does_not_fit_the_images_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        Classify()(model, (torch.rand(2, 3, 7, 9), torch.tensor([0, 2])))


def test_a_fault_inside_the_model_keeps_its_own_error():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(6, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Classify()(model, (torch.rand(2, 4), torch.tensor([0, 2])))
