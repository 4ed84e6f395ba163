import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from onward import Data, InputError
from onward.recipes import Mixture
from support.training import fit, pause_at, paused


class Tagged:
    def __init__(self, tag, size):
        self.tag, self.size = tag, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.tag, range(self.size)[index]


def tagged(*sizes):
    return [Tagged(tag, size) for tag, size in enumerate(sizes)]


@pytest.mark.parametrize("weights", [[1, 1, 1], [70, 29.9, 0.1], [0, 3, 1], np.array([0.2, 0.5, 0.3])])
def test_every_stretch_has_each_share_to_within_a_few_samples(weights):
    tags = np.array([tag for tag, _ in Mixture(tagged(5, 1000, 77), weights, length=5000)])
    for tag, weight in enumerate(weights):
        off = np.cumsum(tags == tag) - np.arange(1, 5001) * weight / sum(weights)
        assert abs(off).max() <= 1.5


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 250])
def test_a_dataset_is_read_in_whole_passes_that_go_on_over_epochs(size):
    mixture = Mixture(tagged(size, 40), [2, 1], length=101)
    drawn = []
    for epoch in range(12):
        mixture.set_epoch(epoch)
        drawn += [index for tag, index in mixture if tag == 0]
    passes = [drawn[start : start + size] for start in range(0, 3 * size, size)]
    assert all(sorted(each) == list(range(size)) for each in passes)
    assert size < 16 or len({tuple(each) for each in [*passes, range(size)]}) == 4


def test_without_weights_an_epoch_has_each_sample_once_however_it_is_read():
    mixture = Mixture(tagged(3000, 700, 1234))
    everything = [(tag, index) for tag, size in enumerate((3000, 700, 1234)) for index in range(size)]
    shuffled = DataLoader(mixture, 50, shuffle=True, collate_fn=list)
    assert sorted(sample for batch in shuffled for sample in batch) == sorted(mixture) == everything


def test_billions_of_samples_need_no_array_and_are_spread_out():
    tracemalloc.start()
    mixture = Mixture(tagged(3 * 10**9, 10**9), [1, 3])
    drawn = [mixture[index] for index in range(-2000, 0)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert Counter(tag for tag, _ in drawn) == {0: 500, 1: 1500}
    tenths = Counter(index // 10**8 for tag, index in drawn if tag == 1)
    assert len(set(drawn)) == 2000 and len(tenths) == 10 and min(tenths.values()) > 100


def train(run, hooks=(), weights=(3, 1), **settings):
    seen = []

    def task(model, batch):
        seen.append(list(zip(*(each.tolist() for each in batch), strict=True)))
        return model(batch[1].float()[:, None]).square().mean()

    torch.manual_seed(0)
    data = Data(Mixture(dict(zip("ab", tagged(6, 10), strict=True)), weights))
    return fit(run, torch.nn.Linear(1, 1), data, task, hooks, **settings), seen


def test_each_batch_of_a_run_has_the_shares_in_an_order_that_follows_the_seed_and_resumes(capsys):
    whole, batches = train("whole")
    assert all(sorted(tag for tag, _ in batch) == [0, 0, 0, 1] for batch in batches)
    assert sorted(index for batch in batches for tag, index in batch if tag) == list(range(10))
    shown = capsys.readouterr().out
    assert "Source a: 6 samples, 75.0% of the mixture, repeated 5.00 times in this run" in shown
    assert "Source b: 10 samples, 25.0% of the mixture, repeated 1.00 times in this run" in shown
    assert train("other", seed=1)[1] != batches

    with paused():
        train("broken", [pause_at(5)])
    with pytest.raises(InputError, match="data has changed"):
        train("broken", weights=(1, 1))
    resumed, rest = train("broken")
    assert rest == batches[5:] and torch.equal(resumed.model.weight, whole.model.weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one"),
        (([[1], iter([1])],), "has no indices"),
        (([[1], []], [1, 1]), "Dataset 1 of the Mixture is empty"),
        (([[1], [2]], [1]), "one weight for each"),
        (({"a": [1]}, {"b": 1}), "one weight for each"),
        (([[1], [2]], [1, -1]), r"weights\[1\]"),
        (([[1], [2]], [1, float("nan")]), r"weights\[1\]"),
        (([[1], [2]], [0, 0]), "nothing to draw from"),
    ],
)
def test_what_cannot_be_mixed_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Mixture(*arguments)
