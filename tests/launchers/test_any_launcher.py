"""What holds under every launcher, a user's own among them, and how that one is chosen."""

import json
import os
import signal

import pytest

from onward.config import fields, options
from onward.config.launcher import LauncherSettings
from onward.errors import InputError

TRAIN = ("train", "experiment=gated")
ON_SLURM = pytest.param("slurm", marks=[pytest.mark.slurm, pytest.mark.xdist_group("slurm")])


@pytest.fixture(params=["local", ON_SLURM, "toy"])
def launched(request, gated):
    """The overrides that choose the launcher, and wait for its jobs."""
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return f"launcher={request.param}", "launcher.wait=true"


@pytest.mark.slow
def test_a_run_is_seen_stopped_and_resumed_to_the_same_bits_and_predicts(gated, launched, unbroken):
    (gated.path / "gates/0_3_1.json").touch()  # only rank 0 hears of a stop while it stands at a gate
    waiting = gated.start(*TRAIN, *launched, "launcher.ranks=2", "run.dir=run", "hooks.gate.steps=[3]")
    gated.at_gate(3)
    assert gated.statuses("run") == {"run": "running"}
    gated.onward("stop", "run")
    gated.finish(waiting, 143)
    assert gated.statuses("run") == {"run": "paused"}
    gated.onward("resume", "run")
    assert [attempt.start_step for attempt in gated.run("run").read().attempts] == [0, 3]
    assert gated.result("run") == unbroken(2)

    gated.onward("predict", "run", "rows.jsonl", *launched, "launcher.ranks=2")
    rows = map(json.loads, (gated.path / "rows.jsonl").read_text().splitlines())
    assert [row["index"] for row in rows] == list(range(8))


@pytest.mark.slow
def test_a_search_goes_from_rung_to_rung_and_a_killed_trial_still_wins(gated, launched, unbroken):
    search = ("-m", "lr=1e-5,0.01", "search.rungs=[10]", "search.reduction=2", "run.dir=sweep")
    (gated.path / "gates/1e-05_6_0.json").touch()
    waiting = gated.start(*TRAIN, *launched, *search, "hooks.gate.tag=${lr}", "hooks.gate.steps=[6]")
    os.kill(gated.at_gate(6, seed=0.01)["pid"], signal.SIGKILL)
    gated.finish(waiting)
    assert gated.statuses("sweep") == {"run_1": "finished", "run_0": "pruned"}
    assert gated.result("sweep/run_1") == unbroken()
    assert (gated.path / "sweep/sweep.png").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_input_that_only_the_job_refuses_gives_2(gated, launched):
    words = ("run.dir=out", "data.path=absent.txt", "launcher.check_data=false", "launcher.ranks=2")
    assert "absent.txt" in gated.onward(*TRAIN, *launched, *words, code=2)
    assert not gated.run("out").exists()


@pytest.mark.slow
def test_a_job_of_ones_own_launcher_is_taken_out_of_its_queue_and_its_run_moves_on(gated, unbroken):
    (gated.path / "gates/hold").touch()
    assert "as job" in gated.onward(*TRAIN, "launcher=toy", "launcher.check_data=false", "run.dir=run")
    assert gated.statuses("run") == {"run": "queued"}
    assert "already queued" in gated.onward("resume", "run", code=2)
    gated.onward("stop", "run")
    assert gated.statuses("run") == {"run": "paused"}
    gated.until(lambda: not gated.processes())
    assert "Weights, metrics and logs" in gated.onward("resume", "run", "launcher=local")
    assert gated.result("run") == unbroken()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hodl": "a"}, "launcher.hodl is not an argument of Background. Did you mean launcher.hold?"),
        ({}, "Background needs the argument hold"),
        ({"_target_": "os.getcwd"}, "is no launcher: it lacks check, submit, state, cancel"),
    ],
)
def test_ones_own_launcher_is_refused_before_anything_is_called(gated, monkeypatch, values, message):
    monkeypatch.syspath_prepend(gated.path)
    with pytest.raises(InputError, match=message):
        options.build_launcher(fields.fill(LauncherSettings, {"_target_": "toy.Background", **values}))


def test_ones_own_launcher_gets_its_keys_and_the_common_ones_that_it_names(gated, monkeypatch):
    monkeypatch.syspath_prepend(gated.path)
    given = {"_target_": "toy.Background", "hold": "a", "partition": "low", "ranks": 2}
    assert vars(options.build_launcher(fields.fill(LauncherSettings, given))) == {
        "hold": "a",
        "partition": "low",
    }
