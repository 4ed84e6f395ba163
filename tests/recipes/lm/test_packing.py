import random

import pytest

from onward.recipes.lm.packing import best_fit


def slow_best_fit(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        if fitting := [room for room in rooms if room >= length]:
            rooms[rooms.index(min(fitting))] -= length
        else:
            rooms.append(capacity - length)
    return sorted(capacity - room for room in rooms)


@pytest.mark.parametrize("seed", range(5))
def test_packs_hold_everything_once_and_fill_as_the_textbook_rule_does(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 64) for _ in range(seed * 50)]
    packs = best_fit(lengths, 64)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert sorted(sum(lengths[index] for index in pack) for pack in packs) == slow_best_fit(lengths, 64)


def test_a_length_beyond_the_capacity_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        best_fit([3, 9], 8)
