"""Streams that are scored whole."""

from itertools import count, islice

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from onward import Data, InputError
from onward.data import stream
from support.training import fit


class Rows(IterableDataset):
    def __init__(self, size=None):
        self.size = size

    def __iter__(self):
        return (torch.tensor([float(number)]) for number in islice(count(), self.size))


class Counted(Rows):
    def __len__(self):
        return self.size


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(stream, "LONG", 3)
    monkeypatch.setattr(stream, "ENDLESS", 6)


def train(data, **settings):
    return fit("run", nn.Linear(1, 1), data, lambda model, x: model(x).mean(), batch_size=2, **settings)


def test_an_endless_test_stream_is_named_and_then_refused(caplog):
    with pytest.raises(InputError, match=r"test stream has not ended after 6 batches.*make it end"):
        train(Data(Rows(), Rows(), test=Rows()), eval={"batches": 8})
    assert "test stream has not ended after 3 batches" in caplog.text
    assert "val stream" not in caplog.text


def test_an_endless_validation_stream_is_refused_with_its_own_cure():
    with pytest.raises(InputError, match=r"val stream has not ended.*Set eval\.batches"):
        train(Data(Rows(), Rows()))


@pytest.mark.parametrize("rows", [Rows(12), Counted(40)])
def test_a_stream_that_ends_in_time_or_has_a_length_is_scored_whole(rows):
    trainer = train(Data(Rows(), test=rows))
    mean = trainer.model(torch.tensor([(rows.size - 1) / 2])).item()
    assert trainer.evaluate("test")["test/loss"] == pytest.approx(mean, abs=1e-5)
