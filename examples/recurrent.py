"""A GRU that forecasts long noisy waves a window at a time, and carries its state from batch to batch.

Stop it with Ctrl-C and run it again: the state is in the checkpoint, so it ends as if it had never stopped.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, Trainer

WAVES = 16
WINDOW = 8


def windows(count: int) -> TensorDataset:
    """Read in order, row i of each batch goes on from row i of the batch before."""
    time = torch.arange(count * WINDOW + 1)
    waves = torch.sin(time * (0.2 + 0.3 * torch.rand(WAVES, 1)) + 6.28 * torch.rand(WAVES, 1))
    noisy = waves + 0.2 * torch.randn_like(waves)
    inputs = torch.cat(noisy[:, :-1, None].split(WINDOW, 1))
    targets = torch.cat(waves[:, 1:, None].split(WINDOW, 1))
    return TensorDataset(inputs, targets, torch.arange(len(inputs)) < WAVES)


class Forecaster(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.gru = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, inputs, hidden):
        outputs, hidden = self.gru(inputs, hidden)
        return self.head(outputs), hidden


class Task:
    def __init__(self):
        self.hidden = {}  # for training and for evaluation, which may fall in the middle of an epoch

    def __call__(self, model, batch):
        inputs, targets, is_first = batch
        forecasts, hidden = model(inputs, None if is_first[0] else self.hidden[model.training])
        self.hidden[model.training] = hidden.detach()
        return nn.functional.mse_loss(forecasts, targets)

    def state_dict(self):
        return self.hidden

    def load_state_dict(self, state):
        self.hidden = state


torch.manual_seed(0)
train = windows(50)
data = Data(train, windows(10), order=range(len(train)))
settings = {"lr": 1e-2, "batch_size": WAVES, "duration": "4ep", "eval": {"every": 40}}
Trainer(Forecaster(), data, Task(), run={"dir": "runs/recurrent"}, **settings).fit()
