"""Predictions for samples on which the task fails, since they have no labels."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, InputError
from support.training import fit

X = torch.arange(8.0).view(4, 2)


def trained(prepare):
    def task(model, batch):
        x, y = batch
        return (model(prepare(x)) - y).square().mean()

    trainer = fit("run", nn.Linear(2, 1), Data(TensorDataset(X, X[:, :1])), task, duration=1)
    trainer.data.test = TensorDataset(X)
    return trainer


def test_they_go_to_the_model_as_they_are_if_the_task_passes_them_so():
    trainer = trained(lambda x: x.float())
    found = torch.tensor([row["output"] for row in trainer.predict()])
    torch.testing.assert_close(found.flatten(), trainer.model(X).flatten())


def test_they_are_refused_if_the_task_would_have_prepared_them():
    with pytest.raises(InputError, match="changes its inputs before it calls the model"):
        trained(lambda x: x / 255).predict()
