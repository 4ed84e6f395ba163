import tracemalloc
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from onward import Data, InputError
from onward.data.order import Order
from support.project import mine
from support.training import Calls, fit


@pytest.mark.parametrize("size", [1, 2, 1000, 2**14 + 1, 70_001])
def test_an_order_is_a_permutation_that_can_be_entered_anywhere(size):
    whole = np.concatenate(
        [Order(size, 0).slice(3, start, min(size, start + 9999)) for start in range(0, size, 9999)]
    )
    assert sorted(whole) == list(range(size))
    assert list(Order(size, 0).slice(3, size // 2, size)) == list(whole[size // 2 :])
    if size > 2:
        for other in (np.arange(size), Order(size, 0).slice(4, 0, size), Order(size, 1).slice(3, 0, size)):
            assert abs(np.corrcoef(whole, other)[0, 1]) < 4 / size**0.5


def test_a_billion_samples_start_in_little_memory():
    seen = []
    fit("warm", nn.Linear(1, 1), Data(range(4)), lambda model, batch: model.weight.sum(), duration=1)
    tracemalloc.start()
    fit(
        "run",
        nn.Linear(1, 1),
        Data(range(10**9)),
        lambda model, batch: seen.extend(batch.tolist()) or model.weight.sum(),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6 and len(set(seen)) == 40 and max(seen) > 5e8


def test_a_custom_order_is_sliced_as_it_stands():
    batches = []
    data = Data(range(5), order=lambda epoch, generator: torch.tensor([epoch, 4, 4, 3, 2]))
    fit(
        "run",
        nn.Linear(1, 1),
        data,
        lambda model, b: batches.append(b.tolist()) or model.weight.sum(),
        duration="2ep",
    )
    assert batches == [[0, 4, 4, 3], [2], [1, 4, 4, 3], [2]]


@pytest.mark.parametrize(
    "order", [lambda epoch, _: [0] * (epoch + 1), lambda *_: [5], lambda *_: [], lambda *_: [0.5]]
)
def test_an_order_that_does_not_fit_is_refused(order):
    with pytest.raises(InputError, match="order"):
        fit("run", nn.Linear(1, 1), Data(range(5), order=order), lambda model, batch: model.weight.sum())


@pytest.mark.parametrize(
    ("train", "words"),
    [(DataLoader([1]), r"loader\.dataset"), ([], "empty"), (iter([1]), "start again"), (None, "not a")],
)
def test_what_is_no_dataset_is_refused(train, words):
    with pytest.raises(InputError, match=words):
        Data(train)


def test_nested_tensors_are_converted_and_their_containers_kept():
    Pair = namedtuple("Pair", "left right")

    @dataclass(frozen=True)
    class Box:
        pair: Pair

    batches = []
    data = Data(range(4), collate=lambda _: {"box": [Box(Pair(torch.ones(1), "text"))]})
    fit(
        "run",
        nn.Linear(1, 1),
        data,
        lambda model, b: batches.append(b) or model.weight.sum(),
        precision="fp64",
    )
    left, right = batches[0]["box"][0].pair
    assert (left.dtype, right) == (torch.float64, "text")


def test_eval_batches_limits_every_set():
    seen = []
    data = Data(range(4), {"a": range(100), "b": range(100, 103)})
    task = lambda model, batch: (model.training or seen.extend(batch.tolist()), model.weight.sum())[1]  # noqa: E731
    fit("run", nn.Linear(1, 1), data, task, eval={"every": None, "batches": 2}, micro_batch_size=3)
    assert seen == [*range(8), 100, 101, 102]


@pytest.mark.parametrize(("workers", "drop_last", "sizes"), [(0, True, [8, 8]), (2, False, [8, 8, 3, 3])])
def test_a_streams_batches_have_the_batch_size_whatever_the_micro_batches(workers, drop_last, sizes):
    totals = [0]
    count = Calls(after_step=lambda trainer: totals.append(trainer.state.samples))
    layout = {"batch_size": 8, "micro_batch_size": 3, "workers": workers, "drop_last": drop_last}
    fit("run", data=Data(mine.Stream(22)), hooks=[count], duration="1ep", **layout)
    assert list(np.diff(totals)) == sizes
