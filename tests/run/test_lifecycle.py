import ast
import copy
from typing import get_args

import pytest

from onward.run import lifecycle
from onward.run.record import Attempt, Record, Status
from support import ROOT

# A dash is an error, and a star says that the newest attempt takes the status too.
TABLE = """
          queued     running    paused     finished  failed     lost  pruned
queue     queued     queued     queued     queued    queued     -     queued
requeue   queued     queued     queued     -         queued     -     -
withdraw  paused     -          -          -         -          -     -
start     running    running    running    -         running    -     -
pause     paused*    paused*    paused*    -         paused*    -     -
finish    finished*  finished*  finished*  -         finished*  -     -
prune     -          -          pruned     -         -          -     -
fail      failed*    failed*    failed*    failed*   -          -     -
crash     failed*    failed*    failed*    -         -          -     -
undo      before     -          before     -         before     -     -
"""
STATUSES, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {
    (event, status): cell for event, *cells in ROWS for status, cell in zip(STATUSES, cells, strict=True)
}


def record_with(status, **fields):
    attempts = [Attempt(name, "host", 1, 0, 0) for name in ("older", "newest")]
    return Record("id", "toy", 0, ".", "onward train", status=status, attempts=attempts, **fields)


def test_the_expected_table_has_every_status_and_event():
    assert set(EXPECTED) == {(e, s) for e in get_args(lifecycle.Event) for s in get_args(Status)}
    assert set(lifecycle.TRANSITIONS) == set(get_args(lifecycle.Event))


@pytest.mark.parametrize(("event", "status"), EXPECTED)
def test_each_event_in_each_status(event, status):
    record = record_with(status)
    expected = EXPECTED[event, status]

    def happen():
        if event == "undo":
            lifecycle.undo(record, record_with("before"))
        else:
            lifecycle.apply(record, event)

    assert lifecycle.allows(record, event) == (expected != "-")
    if expected == "-":
        with pytest.raises(lifecycle.TransitionError, match=f"toy is {status}, so `{event}`"):
            happen()
        assert record == record_with(status)
        return
    happen()
    assert record.status == expected.rstrip("*")
    newest = record.status if expected.endswith("*") else "running"
    assert [attempt.status for attempt in record.attempts] == ["running", newest]


def test_undo_restores_everything_but_the_frozen_code():
    before = record_with("finished", step=8, code={"path": "old"})
    record = record_with("failed", step=9, code={"path": "new"}, rewrites=[8])
    record.attempts.append(Attempt("refused", "host", 1, 0, 0))
    lifecycle.undo(record, copy.deepcopy(before))
    assert record == record_with("finished", step=8, code={"path": "new"})


def status_writes(source):
    """The lines that assign a `status` attribute, or hand one to something that makes or changes a record."""
    makers = {"Record", "Attempt", "new_attempt", "create_run", "replace", "update", "begin", "open"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr == "status" and isinstance(node.ctx, ast.Store):
            yield node.lineno
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            named = called.rpartition(".")[2] in makers and any(k.arg == "status" for k in node.keywords)
            by_name = called == "setattr" and ast.unparse(node.args[1]) == "'status'"
            if named or by_name or called == "vars(record).update":
                yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "record.status = 'paused'",
        "record.step, attempt.status = 1, 'paused'",
        "creation.create_run(path, config, status='paused')",
        "setattr(record, 'status', 'paused')",
        "vars(record).update(vars(before))",
    ],
)
def test_the_search_for_assignments_finds_each_form(line):
    assert list(status_writes(line)) == [1]


def test_nothing_else_assigns_a_status():
    paths = [*(ROOT / "src").rglob("*.py"), *(ROOT / "launchers").rglob("*.py")]
    writers = {path.relative_to(ROOT).as_posix() for path in paths if any(status_writes(path.read_bytes()))}
    assert writers == {"src/onward/run/lifecycle.py"}
