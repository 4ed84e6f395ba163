"""The settings that differ between runs, whether noted at launch or read from the configs."""

import pytest

from onward.config import trees
from onward.run import creation
from onward.run.directory import Run
from onward.search import varying
from onward.search.sweep import Axes, Sweep

VALUES = [1e-8, "1e-8", 10, "010", "12:00", True, "true", None, "", "a: b\n# c", [0.9, {"x": ["1"]}], "thé"]
EXPECTED = {f"run_{number}": {"model.value": value} for number, value in enumerate(VALUES)}


@pytest.fixture
def configs():
    return {
        name: {"model": {"value": row["model.value"], "depth": 2}, "run": {"name": "x", "dir": name}}
        for name, row in EXPECTED.items()
    }


@pytest.fixture
def records(tmp_path, configs):
    creation.open_sweep(tmp_path, "x")
    return {name: creation.create_run(tmp_path / name, config).read() for name, config in configs.items()}


@pytest.fixture
def noted(tmp_path, records):
    varying.note(Sweep(tmp_path), Axes(keys=["model.value"]))


def test_a_sweep_without_a_note_gives_each_value_with_its_type(tmp_path, records):
    assert repr(varying.read(tmp_path, records)) == repr(EXPECTED)


def test_a_note_spares_reading_the_configs(tmp_path, records, noted):
    for name in records:
        (tmp_path / name / "config.yaml").unlink()
    assert repr(varying.read(tmp_path, records)) == repr(EXPECTED)


def test_a_note_gives_way_to_a_config_that_was_changed(tmp_path, configs, records, noted):
    run = Run(tmp_path / "run_0")
    run.change_config(trees.merge(configs["run_0"], {"model": {"depth": 3}}))
    found = varying.read(tmp_path, {**records, "run_0": run.read()})
    assert [row["model.depth"] for row in found.values()] == [3] + [2] * (len(VALUES) - 1)
