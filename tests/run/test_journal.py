import json
import math

import pytest

from onward.run import events, journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def write(path, steps, **metrics):
    """Returns the journal's length after each step."""
    writer = journal.Journal(path)
    sizes = {}
    for step in steps:
        writer.append({"step": step, "time": 1.0, "metrics": metrics or {"loss": step / 2}})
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


DAMAGE = [
    b"",
    b"[]",
    b"7",
    b"[" * 5000,
    b'{"step": 3, "ti',
    b'{"time": 1.0, "metrics": {"loss": 1}}',
    b'{"step": 3, "metrics": {"loss": 1}}',
    *(
        b'{"step": %s, "time": 1.0, "metrics": {"loss": 1}}' % step
        for step in b'"3" null 3.5 -3 1 93'.split()
    ),
    *(b'{"step": 3, "time": %s, "metrics": {"loss": 1}}' % time for time in b'"x" NaN 1e300'.split()),
    *(
        b'{"step": 3, "time": 1.0, "metrics": %s}' % it
        for it in (b"[]", b'{"a": null}', b'{"a": 1%0400d}' % 0)
    ),
]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
def test_any_damage_costs_one_line_to_a_reader_and_to_a_resume(path, damage):
    sizes = write(path, range(1, 8))
    lines = path.read_bytes().splitlines()
    lines[2] = damage
    path.write_bytes(b"\n".join(lines) + b"\n")
    assert steps(path) == [1, 2, 4, 5, 6, 7]
    journal.cut(path, sizes[5], 5)
    write(path, [6])
    assert steps(path) == [1, 2, 4, 5, 6]


def test_a_deleted_line_does_not_shift_the_cut(path):
    sizes = write(path, range(1, 8))
    path.write_bytes(path.read_bytes()[sizes[1] :])
    journal.cut(path, sizes[5], 5)
    assert steps(path) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "damage", [b"\xff\x00", b"[]", b'{"step": 2}', b'{"step": 2, "kind": [], "reason": "%s"}' % (b"x" * 99)]
)
def test_a_damaged_event_costs_one_line_to_a_reader_and_to_a_resume(path, damage):
    log = events.EventLog()
    log.open(path)
    for step in range(1, 6):
        log.add(step, "spike", "It was high.")
        if step == 3:
            saved = log.state_dict()
    lines = path.read_bytes().splitlines()
    lines[1] = damage
    path.write_bytes(b"\n".join(lines) + b"\n")
    assert len(events.describe(events.read(path), 50)) == 4
    log.load_state_dict(saved)
    log.open(path)
    log.add(4, "spike", "It was high.")
    assert [each["step"] for each in events.read(path)] == [1, 3, 4]
