"""Trains in this process, as a script would."""

import os
import signal

import pytest
import torch

from onward import Hook, Trainer
from support.project import mine

DEFAULTS = {"lr": 1e-2, "duration": 10, "batch_size": 4, "log": {"every": 1}, "device": "cpu"}


def net(**arguments):
    torch.manual_seed(0)
    return mine.Net(**arguments)


def fit(run, model=None, data=None, task=mine.task, hooks=(), **settings):
    given = {**DEFAULTS, "mlflow": {"live": False}, "run": {"dir": run}, **settings}
    trainer = Trainer(net() if model is None else model, data or mine.data(), task, hooks, **given)
    trainer.fit()
    return trainer


class Calls(Hook):
    """A hook made of functions: `Calls(after_step=lambda trainer: ...)`."""

    def __init__(self, **events):
        vars(self).update(events)


def interrupt():
    os.kill(os.getpid(), signal.SIGUSR1)


def pause_at(*steps):
    return Calls(after_step=lambda trainer: trainer.state.step in steps and interrupt())


def paused():
    return pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1))
