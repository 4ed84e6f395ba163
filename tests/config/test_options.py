"""Options by name, and the `_target_`s nested in an optimizer or scheduler."""

import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from onward import InputError
from onward.config import options, targets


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


def test_plain_options_need_no_hydra():
    script = (
        "import sys; from onward.config import options, targets; "
        "targets.build({'betas': options.expand('optimizer', 'adamw', None, 'optimizer')['betas']}, 'optimizer'); "
        "print({'hydra', 'omegaconf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "conf" / "optimizer"
    folder.mkdir(parents=True)
    (folder / "first.yaml").write_text("_target_: a.A\neps: 1\nrest: {a: 1, b: 1}\n")
    (folder / "second.yaml").write_text("eps: 2\nmomentum: 2\nrest: {b: 2}\n")
    return folder


@pytest.mark.parametrize("own", ["eps: 3\nrest: {c: 3}", "_target_: b.B"])
@pytest.mark.parametrize("defaults", ["[first]", "[first, second, _self_]", "[_self_, second, first]"])
def test_a_defaults_list_gives_what_hydra_composes(folder, defaults, own):
    (folder / "mine.yaml").write_text(f"defaults: {defaults}\n{own}\n")
    GlobalHydra.instance().clear()
    with initialize_config_dir(str(folder.parent), version_base="1.3"):
        expected = OmegaConf.to_container(compose(overrides=["+optimizer=mine"]).optimizer)
    assert options.expand("optimizer", "mine", "adamw", "optimizer") == expected


def test_a_defaults_list_leaves_a_scripts_own_hydra_alone(folder):
    (folder / "mine.yaml").write_text("defaults: [first, {/optimizer@rest: second}]\n")
    GlobalHydra.instance().clear()
    with initialize_config_dir(str(folder.parent), version_base="1.3"):
        own = GlobalHydra.instance().hydra
        assert options.expand("optimizer", "mine", "adamw", "optimizer")["rest"]["momentum"] == 2
        assert GlobalHydra.instance().hydra is own


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("[frist]", "Did you mean first"),
        ("first", "must be a list"),
        ("[other]", "each other"),
    ],
)
def test_a_defaults_list_that_cannot_be_followed_is_refused(folder, defaults, message):
    (folder / "mine.yaml").write_text(f"defaults: {defaults}\n")
    (folder / "other.yaml").write_text("defaults: [mine]\n")
    with pytest.raises(InputError, match=message):
        options.expand("optimizer", "mine", "adamw", "optimizer")
