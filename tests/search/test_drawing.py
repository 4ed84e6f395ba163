"""The settings that a search draws."""

import math
from collections import Counter

import pytest

from onward.config import fields
from onward.config.overrides import OverrideParser
from onward.config.schema import SearchSettings
from onward.search import drawing


def draw(*words, **search):
    parser = OverrideParser(None)
    runs = drawing.draw(parser, parser.axes(words), fields.fill(SearchSettings, search))
    return [{each.key_or_group: each.value() for each in run} for run in runs]


@pytest.mark.parametrize("seed", range(3))
def test_each_equal_part_of_a_range_gets_its_share(seed):
    words = [
        "a=tag(log,interval(1e-4,1))",
        "b=interval(-1,1)",
        "c=x,y",
        "d=range(0,40,10)",
        "e=int(interval(1,4))",
    ]
    runs = draw(*words, "f=range(1000000)", "g=tag(log,int(interval(1,255)))", trials=16, seed=seed)
    assert sorted(int((math.log10(run["a"]) + 4) * 4) for run in runs) == list(range(16))
    assert sorted(int((run["b"] + 1) * 8) for run in runs) == list(range(16))
    assert Counter(run["c"] for run in runs) == {"x": 8, "y": 8}
    assert Counter(run["d"] for run in runs) == dict.fromkeys((0, 10, 20, 30), 4)
    assert Counter(run["e"] for run in runs) == dict.fromkeys((1, 2, 3, 4), 4)
    assert sorted(run["f"] // 62500 for run in runs) == list(range(16))
    assert Counter(run["g"].bit_length() for run in runs) == dict.fromkeys(range(1, 9), 2)


def test_a_trial_follows_from_the_seed_and_its_number_alone():
    words = ["a=interval(0,1)", "b=p,q,r"]
    many = draw(*words, trials=54)
    assert all(draw(*words, trials=count) == many[:count] for count in (1, 2, 27))
    assert draw(*reversed(words), "fixed=1", "seed=0,1", trials=5)[1::2] == [
        {**run, "fixed": 1, "seed": 1} for run in many[:5]
    ]
    assert draw(*words, trials=54, seed=1) != many


def test_no_setting_is_drawn_twice():
    assert len({repr(run) for run in draw("a=1,2,3", "b=x,y,z", trials=8)}) == 8
    assert len(draw("a=1,2,3", "b=x,y,z", trials=20)) == 9
