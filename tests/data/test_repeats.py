"""Streams that do not split themselves over their readers."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from onward import Data, InputError
from support import record
from support.training import fit


class Rows(IterableDataset):
    def __init__(self, size, split=False, shuffled=False, kinds=None):
        self.size, self.split, self.shuffled, self.kinds = size, split, shuffled, kinds

    def __iter__(self):
        info = get_worker_info()
        numbers = list(range(self.size))
        if self.split and info:
            numbers = numbers[info.id :: info.num_workers]
        if self.shuffled:
            random.shuffle(numbers)
        for line, number in enumerate(numbers):
            value = random.randrange(self.kinds) if self.kinds else number
            yield {"x": torch.tensor([float(value)]), **({"line": line} if self.split else {})}


def train(data, **settings):
    given = {"workers": 2, "duration": "1ep", "scheduler": "constant", "batch_size": 32, **settings}
    return fit("run", nn.Linear(1, 1), data, lambda model, batch: model(batch["x"]).square().mean(), **given)


@pytest.mark.parametrize("rows", [Rows(3), Rows(100), Rows(6, shuffled=True), Rows(3000, shuffled=True)])
def test_a_stream_that_each_worker_reads_whole_is_refused(rows):
    with pytest.raises(InputError, match=r"train stream repeats: several workers.*workers=0"):
        train(Data(rows))


@pytest.mark.parametrize("name", ["val", "test"])
def test_a_held_out_stream_is_refused_before_any_update(name):
    with pytest.raises(InputError, match=f"{name} stream repeats"):
        train(Data(Rows(64, split=True), **{name: Rows(100)}))
    assert not record("run")["step"]


@pytest.mark.parametrize(
    ("rows", "samples"),
    [(Rows(300, split=True), 300), (Rows(600, kinds=2), 1200), (Rows(600, kinds=2000), 1200)],
)
def test_numbered_shards_and_random_draws_are_no_repeats(rows, samples):
    assert train(Data(rows)).state.samples == samples
