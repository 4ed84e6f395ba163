import pytest

from onward.launch import outcomes
from onward.run import creation
from onward.run.record import Attempt


def make(path, status, **details):
    return creation.create_run(path / "run", {"run": {"name": "toy"}}, status=status, **details)


@pytest.mark.parametrize(
    ("holder", "asker", "expected"),
    [
        ({}, None, "paused"),
        ({}, "7", "queued"),
        ({"pid": 1}, None, "queued"),
        ({"slurm_job": "7", "pid": 1}, "7", "paused"),
        ({"slurm_job": "7"}, "8", "queued"),
        ({"slurm_job": "7"}, None, "queued"),
    ],
)
def test_a_launcher_withdraws_only_a_run_that_is_still_its_own(tmp_path, holder, asker, expected):
    run = make(tmp_path, "queued")
    with run.editing() as record:
        vars(record.ticket).update(holder)
    outcomes.withdraw([run], asker)
    assert run.read().status == expected


@pytest.mark.parametrize(
    ("status", "attempts"),
    [
        ("running", [("failed", "died")]),
        ("paused", [("paused", None), ("failed", "died")]),
        ("failed", [("failed", None)]),
        ("finished", [("finished", None)]),
    ],
)
def test_a_crash_is_recorded_unless_the_run_has_recorded_its_end(tmp_path, status, attempts):
    run = make(tmp_path, status, attempts=[Attempt("a", "host", 1, 0, 0, status=status)])
    outcomes.record_crash(run, "died")
    record = run.read()
    assert [(attempt.status, attempt.error) for attempt in record.attempts] == attempts
    assert record.status == attempts[-1][0]
