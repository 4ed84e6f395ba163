import json
import math

import pytest

from onward.runs import journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def write(path, steps, **metrics):
    """Returns the journal's length after each step."""
    writer = journal.Journal(path)
    sizes = {}
    for step in steps:
        writer.append({"step": step, "metrics": metrics or {"loss": step / 2}})
        sizes[step] = writer.size
        assert writer.size == path.stat().st_size
    writer.close()
    return sizes


def steps(path, offset=0):
    return [record["step"] for record, _ in journal.read(path, offset)]


def test_reading_goes_on_from_any_offset_that_writing_gave(path):
    assert steps(path) == []
    sizes = {**write(path, [1, 2]), **write(path, [3])}
    assert {record["step"]: end for record, end in journal.read(path)} == sizes
    assert steps(path, sizes[1]) == [2, 3]


def test_non_finite_values_are_strict_json_and_come_back_as_floats(path):
    write(path, [1], a=math.nan, b=math.inf, c=-math.inf, d=0.1)
    assert json.loads(path.read_text())["metrics"] == {
        "a": "NaN",
        "b": "Infinity",
        "c": "-Infinity",
        "d": 0.1,
    }
    ((record, _),) = journal.read(path)
    assert math.isnan(record["metrics"].pop("a"))
    assert record["metrics"] == {"b": math.inf, "c": -math.inf, "d": 0.1}


def test_a_damaged_line_is_reported_and_an_unfinished_one_is_waited_for(path, logged_warnings):
    write(path, [1])
    path.write_bytes(path.read_bytes() + b"\x00\xff\n")
    write(path, [2])
    path.write_bytes(path.read_bytes() + b'{"step": 3, "metrics": {}}')
    assert steps(path) == [1, 2]
    assert len(logged_warnings) == 1 and "damaged line" in logged_warnings[0]


def test_a_cut_goes_back_to_the_checkpoints_length(path, logged_warnings):
    sizes = write(path, [1, 2, 3])
    journal.cut(path, sizes[2], 2)
    assert (steps(path), logged_warnings) == ([1, 2], [])


@pytest.mark.parametrize("error", [-3, 1000])
def test_a_cut_goes_by_step_when_the_length_does_not_fit(path, logged_warnings, error):
    sizes = write(path, [1, 2, 3])
    journal.cut(path, sizes[2] + error, 2)
    assert (steps(path), path.stat().st_size) == ([1, 2], sizes[2])
    assert len(logged_warnings) == 1


def test_the_newest_values_come_from_the_tail_alone(path, logged_warnings):
    write(path, [1], early=1)
    write(path, range(2, 100))
    write(path, [100], score=7)
    assert journal.last(path, tail=200) == {"step": 100, "metrics": {"loss": 49.5, "score": 7}}
    assert logged_warnings == []
