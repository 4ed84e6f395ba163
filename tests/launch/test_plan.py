"""A launch is planned and checked without a trace, and only then applied."""

from pathlib import Path

import pytest

from onward.config.composing import Composer
from onward.errors import InputError
from onward.launch import launching, wanted
from onward.launch.plan import plan
from onward.run.directory import Run
from onward.search import varying
from onward.search.sweep import Sweep


def planned(*overrides):
    request = wanted.sweep(Composer(), ["run.dir=sweep", "launcher.check_data=false", *overrides])
    return plan(request, request.existing())


def apply(planned):
    launching.apply(planned, launching.LaunchTransaction())


def end(name, status):
    with Run(name).editing() as record:
        record.status = status


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_planning_and_checking_say_what_would_happen_and_write_nothing():
    launching.check(first := planned("seed=0,1"))
    assert not contents()
    apply(first)
    end("sweep/run_0", "finished")
    end("sweep/run_1", "paused")
    before = contents()

    launching.check(again := planned("seed=0,1,2"))
    assert [run.action for run in again.runs] == ["leave", "resume", "create"]
    other = planned("seed=0,5")
    assert other.runs[1].changes == {"seed": (1, 5)}
    with pytest.raises(InputError, match="run_1 was started with another seed"):
        launching.check(other)
    assert contents() == before


def test_a_plan_that_another_launch_has_overtaken_is_refused():
    early = planned("seed=0")
    apply(planned("seed=0"))
    with pytest.raises(InputError, match="already made"):
        apply(early)
    while_at_work = planned("seed=0")
    end("sweep/run_0", "finished")
    with pytest.raises(InputError, match="has ended since"):
        apply(while_at_work)
    assert Run("sweep/run_0").read().status == "finished"


def test_runs_that_failed_and_are_given_other_options_are_listed_with_those():
    apply(planned("optimizer=sgd,adamw"))
    end("sweep/run_0", "failed")
    end("sweep/run_1", "failed")
    apply(planned("optimizer=adamw,sgd"))
    table = varying.read(Path("sweep"), Sweep(Path("sweep").absolute()).records())
    assert {name: row["optimizer"] for name, row in table.items()} == {"run_0": "adamw", "run_1": "sgd"}
