"""K-fold validation. Each fold is a run of its own, so after an interruption the script carries on where it was."""

import statistics

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from onward import Data, Loss, Trainer

FOLDS = 3

torch.manual_seed(0)
points = torch.randn(600, 2)
dataset = TensorDataset(points, (points.norm(dim=1) > 1.2).long())
shuffled = torch.randperm(len(dataset)).tolist()


def task(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return Loss.mean(nn.functional.cross_entropy(logits, labels), len(labels), {"accuracy": accuracy})


scores = []
for fold in range(FOLDS):
    val = Subset(dataset, shuffled[fold::FOLDS])
    train = Subset(dataset, [index for place, index in enumerate(shuffled) if place % FOLDS != fold])
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    run = {"name": "k_fold", "dir": f"runs/k_fold/fold_{fold}"}
    Trainer(model, Data(train, val), task, lr=3e-2, duration="10ep", run=run).fit()
    inputs, labels = dataset[val.indices]
    scores.append((model(inputs).argmax(1) == labels).float().mean().item())

print(f"Accuracy {statistics.mean(scores):.3f}, deviation {statistics.stdev(scores):.3f}")
