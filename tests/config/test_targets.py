"""The `_target_`s nested in an optimizer or scheduler."""

from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import pytest
import torch

from onward import InputError
from onward.config import targets


@dataclass
class Point:
    x: int


SCRIPT_VALUES = {
    "a_class": Point,
    "a_dataclass": Point(1),
    "a_tensor": torch.ones(2),
    "a_lambda": lambda step: step,
    "a_partial": partial(int, base=2),
    "a_tuple": (0.9, 0.99),
    "a_named_tuple": namedtuple("Betas", "first second")(0.9, 0.99),
    "keyed_by_class": {Point: 1},
    "interpolation": "${text}",
    "missing": "???",
    "lambda_": 0.5,
}


def test_the_values_of_a_script_arrive_untouched():
    def local(**arguments):
        return arguments

    built = targets.build({**SCRIPT_VALUES, "nested": [{"_target_": local, **SCRIPT_VALUES}]}, "optimizer")
    for arguments in (built, built["nested"][0]):
        for name, value in SCRIPT_VALUES.items():
            assert arguments[name] == value if type(value) in (str, dict) else arguments[name] is value, name


def test_a_nested_target_takes_positional_arguments_and_may_be_left_unbuilt():
    third = {"_target_": "fractions.Fraction", "_args_": [1, 3]}
    unbuilt = {"_target_": "builtins.dict", "_recursive_": False, "node": third}
    assert targets.build({"a": third, "b": unbuilt}, "x") == {"a": Fraction(1, 3), "b": {"node": third}}


@pytest.mark.parametrize("target", ["fractions.Fraction", Fraction])
def test_a_partial_is_a_plain_one(target):
    made = targets.build({"_target_": target, "_partial_": True, "denominator": 4}, "x")
    assert made(1) == Fraction(1, 4)
    assert type(made) is partial
    assert vars(made) == {}  # LambdaLR saves these


def test_errors_are_those_of_the_target():
    with pytest.raises(InputError, match=r"x\.a\._target_=fractions\.Fracton does not exist.*Fraction"):
        targets.build({"a": {"_target_": "fractions.Fracton"}}, "x")
    with pytest.raises(ZeroDivisionError):
        targets.build({"a": {"_target_": "fractions.Fraction", "_args_": [1, 0]}}, "x")
