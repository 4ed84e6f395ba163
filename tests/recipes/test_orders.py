import pytest
import torch

from onward import InputError
from onward.recipes.orders import Bucketed, Weighted


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_weighted_draws_in_proportion_from_the_given_generator():
    order = Weighted([0, 1, 0, 3, 0], samples=20_000)
    shares = order(0, seeded(0)).bincount(minlength=5) / 20_000
    assert shares[[0, 2, 4]].tolist() == [0, 0, 0]
    assert shares[3].item() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(order(0, seeded(1)), order(0, seeded(1)))


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [1, float("nan")], [[1, 2]]])
def test_weights_that_are_no_distribution_are_refused(weights):
    with pytest.raises(InputError, match="weight"):
        Weighted(weights)


@pytest.mark.parametrize("size", [3, 8, 1003])
def test_bucketed_shows_every_sample_once(size):
    assert sorted(Bucketed(list(range(size)), 8)(0, seeded(0)).tolist()) == list(range(size))


def test_bucketed_batches_need_little_padding_and_come_in_no_order_of_length():
    lengths = torch.randint(1, 200, (1003,), generator=seeded(0))
    order = Bucketed(lengths, 8)
    batches = lengths[order(0, seeded(1))].split(8)
    assert sum(len(batch) * batch.max() for batch in batches) < 1.05 * lengths.sum()
    assert torch.stack([batch.max() for batch in batches]).diff().lt(0).sum() > 40
    assert not torch.equal(order(0, seeded(1)), order(1, seeded(2)))
