"""Searches through the commands. Their runs are forked; tests/launchers/test_search.py has the real launchers."""

import csv
import io
import json
import shutil
import statistics
from pathlib import Path
from unittest.mock import ANY

import pytest
from mlflow import MlflowClient

from support import assert_equal, curves, record, training_state, weights

FORKED = {"FORKED_RUNS": "0"}
RATES = "lr=1e-4,1e-1,3e-2,1e-3,3e-1,3e-3"
SEARCH = ["-m", RATES, "search.rungs=[3,7]", "search.reduction=2"]

HOOKS = '''
import os, onward

class Ruin(onward.Hook):
    def __init__(self, how=None):
        self.how = how

    def after_step(self, trainer):
        if self.how == "raise":
            raise ZeroDivisionError
        if self.how == "die":
            os.kill(os.getpid(), 9)
        if self.how == "stop":
            trainer.stop()
        if self.how == "spoil" and trainer.state.step == 3:
            trainer.model.head.bias.data.fill_(float("nan"))

class Meddling(onward.Hook):
    """Changes the weights and its own state at each evaluation."""
    count = 0

    def after_eval(self, trainer, metrics):
        self.count += 1
        trainer.model.head.bias.data += 0.01 * self.count
        trainer.log({"own/score": -metrics["val/loss"]})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
'''


@pytest.fixture
def search(project):
    (project / "more.py").write_text(HOOKS)

    def search(folder, *words, code=0, **variables):
        return project.train(folder, *words, code=code, env={**FORKED, **variables})

    return search


def resume(project, *words, code=0, **variables):
    return project.onward("resume", *words, code=code, env={**FORKED, **variables})


def records(sweep):
    return [record(each) for each in sorted(sweep.glob("run_*"), key=lambda path: int(path.name[4:]))]


def ends(sweep):
    return [(each["status"], each["step"]) for each in records(sweep)]


def rows(project, *words):
    return json.loads(project.onward("status", *words, "--json").out)


def halving(scores, reduction=2):
    """The step at which each run should end, from its whole curve."""
    steps = dict.fromkeys(range(len(scores)), 12)
    alive = list(steps)
    for rung in (3, 7):
        alive.sort(key=lambda index: (scores[index][rung], index))
        kept = -(-len(alive) // reduction)
        steps.update(dict.fromkeys(alive[kept:], rung))
        del alive[kept:]
    return [("finished" if step == 12 else "pruned", step) for step in steps.values()]


def assert_same_training(run, other):
    assert_equal(weights(run), weights(other))
    assert_equal(training_state(run), training_state(other))
    assert curves(run)["train/loss"] == curves(other)["train/loss"]


@pytest.mark.slow
def test_survivors_are_those_that_the_whole_curves_predict_in_any_order_and_through_kills(project, search):
    search("whole", "-m", RATES, "eval.every=1")
    expected = halving([curves(project / f"whole/run_{n}")["val/loss"] for n in range(6)])
    assert len(set(expected)) == 3
    result = search("calm", *SEARCH)
    assert ends(project / "calm") == expected
    assert "Rung 3: 3 of 6 went on." in result.out and "2 finished, 4 pruned" in result.out
    spent = sum(
        each["step"] - each["start_step"] for run in records(project / "calm") for each in run["attempts"]
    )
    assert spent == 6 * 3 + 3 * 4 + 2 * 5 and f"That is {spent} updates" in result.out

    search("rough", *SEARCH, "hooks.trouble.at={step2:KILL,step6:KILL,step7:TERM}", code=143, FORKED_RUNS="1")
    shown = project.onward("status", "rough").out
    assert "Rung 7: 0 of 3 have arrived; waits for" in shown and "(paused)" in shown
    resume(project, "rough", FORKED_RUNS="2")
    assert ends(project / "rough") == expected
    for number, (status, _) in enumerate(expected):
        assert curves(project / f"rough/run_{number}") == curves(project / f"calm/run_{number}")
        if status == "finished":
            assert_same_training(project / f"rough/run_{number}", project / f"whole/run_{number}")
    assert [row["status"] for row in rows(project, "rough")] == ["finished"] * 2 + ["pruned"] * 4


def test_a_rung_leaves_no_trace_in_hooks_or_a_schedule_and_ranks_by_a_hooks_metric(project, search):
    words = ["hooks.own._target_=more.Meddling", "eval.metric=own/score", "eval.mode=max"]
    words += ["scheduler=plateau", "scheduler.patience=0"]
    search("sweep", "-m", "lr=1e-4,3e-3", "search.rungs=[3,5]", *words)
    assert ends(project / "sweep") == [("pruned", 3), ("finished", 12)]
    project.train("alone", "lr=3e-3", *words)
    assert_same_training(project / "sweep/run_1", project / "alone")
    assert record(project / "sweep/run_1")["best"] == record(project / "alone")["best"]
    with_rung = curves(project / "sweep/run_1")["own/score"]
    assert with_rung.pop(3) and with_rung == curves(project / "alone")["own/score"]


@pytest.mark.slow
def test_a_kill_at_each_write_of_a_decision_changes_nothing(project, search):
    words = ["-m", "lr=1e-4,3e-3,1e-3", "search.rungs=[2]", "duration=3"]
    search("calm", *words)
    assert ends(project / "calm") == [("pruned", 2), ("finished", 3), ("pruned", 2)]
    for write in range(1, 20):
        folder = f"sweep_{write}"
        if not (search(folder, *words, code=None, KILL_AT_WRITE=str(write)).code):
            break
        assert "completes the search" in project.onward("status", folder).out
        resume(project, folder)
        assert ends(project / folder) == ends(project / "calm")
        assert [len(each["attempts"]) for each in records(project / folder)] == [1, 2, 1]
        assert_same_training(project / folder / "run_1", project / "calm/run_1")
    assert write == 7  # the decision, three records, and the record and its spare for one launch


def test_trials_that_fail_die_or_diverge_rank_last_and_hold_nothing_up(project, search):
    words = [
        "hooks.ruin._target_=more.Ruin",
        "hooks.ruin.how=raise,die,spoil,null,stop",
        "launcher.retries=1",
    ]
    search("sweep", "-m", *words, "search.rungs=[3]", "search.reduction=1.1", code=1)
    statuses = ["failed", "failed", "pruned", "finished", "finished"]
    assert [each["status"] for each in records(project / "sweep")] == statuses
    before = records(project / "sweep")
    assert [len(each["attempts"]) for each in before] == [1, 2, 1, 2, 1]
    assert {row["dir"][-1] for row in rows(project, "sweep")[:2]} == {"3", "4"}
    assert "No run in sweep is left" in resume(project, "sweep").out
    assert records(project / "sweep") == before


def test_a_search_whose_trials_all_fail_decides_nothing(project, search):
    words = [
        "-m",
        "lr=1e-4,3e-3",
        "search.rungs=[3]",
        "hooks.ruin._target_=more.Ruin",
        "hooks.ruin.how=raise",
    ]
    search("sweep", *words, code=1)
    resume(project, "sweep", "hooks.ruin.how=null")
    assert ends(project / "sweep") == [("pruned", 3), ("finished", 12)]


def test_ties_go_to_the_earlier_run(project, search):
    search("sweep", "-m", "vars.idle=c,a,b", "search.rungs=[1]", "duration=2", FORKED_RUNS="3")
    assert ends(project / "sweep") == [("finished", 2), ("pruned", 1), ("pruned", 1)]


def test_a_pruned_run_is_left_by_its_sweep_and_taken_to_the_end_by_name(project, search):
    words = ["-m", "lr=1e-4,3e-3", "search.rungs=[25%,50%]"]
    search("sweep", *words)
    search("sweep", *words)
    resume(project, "sweep", "log.every=2")
    assert ends(project / "sweep") == [("pruned", 3), ("finished", 12)]
    resume(project, "sweep/run_0")
    project.train("alone", "lr=1e-4")
    assert_same_training(project / "sweep/run_0", project / "alone")
    assert "cannot be changed" in resume(project, "sweep", "search.rungs=[5]", code=2).err
    assert "cannot be changed" in resume(project, "sweep", "eval.mode=max", code=2).err


def test_resuming_the_trial_that_a_rung_waits_for_completes_the_search(project, search):
    (project / ".run_0_2_TERM").touch()
    search("sweep", "-m", "lr=3e-3,1e-4", "search.rungs=[3]", "hooks.trouble.at.step2=TERM", code=143)
    assert "waits for run_1 (paused)" in project.onward("status", "sweep/run_0").out
    assert "waits at a rung" in resume(project, "sweep/run_0").out
    resume(project, "sweep/run_1")
    assert ends(project / "sweep") == [("finished", 12), ("pruned", 3)]


def test_repeats_are_ranked_and_pruned_together_by_their_mean(project, search):
    words = ["-m", "lr=1e-4,3e-2,1e-3", "seed=0,1", "vars.name=of_${seed}", "duration=4"]
    search("sweep", *words, "search.rungs=[2]")
    statuses = ["pruned"] * 2 + ["finished"] * 2 + ["pruned"] * 2
    assert [each["status"] for each in records(project / "sweep")] == statuses
    scores = [each["best"]["value"] for each in records(project / "sweep")]
    spent = [each["cpu_hours"] for each in sorted(rows(project, "sweep"), key=lambda each: each["dir"])]
    assert rows(project, "sweep", "--groups") == [
        {
            "settings": {"lr": rate},
            "runs": 2,
            "mean": pytest.approx(statistics.mean(scores[first : first + 2])),
            "std": pytest.approx(statistics.stdev(scores[first : first + 2])),
            "unfinished": 0,
            "gpu_hours": 0,
            "cpu_hours": pytest.approx(sum(spent[first : first + 2])),
            "bill": ANY,
        }
        for rate, first in [(3e-2, 2), (1e-3, 4), (1e-4, 0)]
    ]
    assert project.onward("status", "sweep").out.splitlines()[1].split()[:2] == ["lr", "mean"]
    resume(project, "sweep", "seed=0,1,2")
    assert [each["status"] for each in records(project / "sweep")] == [
        *statuses,
        "pruned",
        "finished",
        "pruned",
    ]


@pytest.mark.slow
def test_a_grid_grows_by_what_it_lacks_as_if_it_had_been_launched_so(project, search):
    words = ["-m", "vars.name=at_${lr}", "model.width=4,8", "duration=2"]
    search("sweep", *words, "lr=1e-3")
    resume(project, "sweep/run_0", "duration=3")
    before = records(project / "sweep")
    listed = resume(project, "sweep", "lr=0.001,3e-3", "launcher.dry_run=true").out
    assert "2 runs, 4 updates in all" in listed and records(project / "sweep") == before
    resume(project, "sweep", "lr=0.001,3e-3")
    assert records(project / "sweep")[:2] == before
    assert ends(project / "sweep")[2:] == [("finished", 2)] * 2
    search("whole", *words, "lr=1e-3,3e-3")
    assert_same_training(project / "sweep/run_3", project / "whole/run_3")
    assert "name: at_0.003" in (project / "sweep/run_3/config.yaml").read_text()
    assert "Adding 0 runs" in resume(project, "sweep", "lr=3e-3,1e-3").out
    assert "Adding 4 runs" in resume(project, "sweep", "seed=0,1").out

    preset = project / "conf/experiment/tiny.yaml"
    preset.write_text(preset.read_text().replace("batch_size: 6", "batch_size: 7"))
    assert "batch_size" in resume(project, "sweep", "seed=0,1,2", code=2).err
    assert "Adding 4 runs" in resume(project, "sweep", "seed=0,1,2", "batch_size=6").out


def test_a_resume_that_adds_nothing_leaves_the_sweep_whole_for_later_growth(project, search):
    search("sweep", "-m", "lr=tag(log,interval(1e-4,1e-1))", "search.trials=2", "duration=1")
    assert "cannot be lowered" in resume(project, "sweep", "search.trials=1", code=2).err
    assert "several values" in resume(project, "sweep", "lr=0.5", "batch_size=2").out
    assert "2 runs, 2 updates" in resume(project, "sweep", "seed=0,1", "launcher.dry_run=true").out


def test_a_dry_resume_names_its_runs_and_one_value_for_a_swept_key_narrows_nothing(project, search):
    search("sweep", "-m", "lr=1e-3,3e-3", "duration=1")
    assert "No run in sweep is left" in resume(project, "sweep", "launcher.dry_run=true").out
    listed = resume(project, "sweep", "duration=2", "launcher.dry_run=true").out
    assert "To resume: run_0 (from update 1), run_1 (from update 1)" in listed
    resume(project, "sweep", "duration=2", "lr=1e-3")
    assert "2 runs, 4 updates" in resume(project, "sweep", "seed=0,1", "launcher.dry_run=true").out


def test_a_sweep_that_stored_no_plan_grows_by_its_command(project, search):
    search("sweep", "-m", "lr=1e-3,3e-3", "duration=1")
    content = json.loads((project / "sweep/sweep.json").read_text())
    (project / "sweep/sweep.json").write_text(
        json.dumps({key: content[key] for key in ("format_version", "id", "name")})
    )
    resume(project, "sweep", "lr=1e-3,1e-2")
    assert sorted(row["varying"]["lr"] for row in rows(project, "sweep")) == [1e-3, 3e-3, 1e-2]


def test_more_trials_keep_the_earlier_ones_and_their_verdicts(project, search):
    words = ["-m", "lr=tag(log,interval(1e-4,1e-1))", "search.rungs=[50%]", "duration=4"]
    search("sweep", *words, "search.trials=3")
    before = records(project / "sweep")
    assert "start a new search" in resume(project, "sweep", "batch_size=2,4", code=2).err
    assert "another duration" in resume(project, "sweep", "search.trials=6", "duration=9", code=2).err
    resume(project, "sweep", "search.trials=6")
    assert records(project / "sweep")[:3] == before
    search("whole", *words, "search.trials=6")
    for number, end in enumerate(ends(project / "whole")[3:], 3):
        assert ends(project / "sweep")[number] == end
        assert_same_training(project / f"sweep/run_{number}", project / f"whole/run_{number}")


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("lr=1e-3,1e-2 search.rungs=[12]", "not before the end"),
        ("lr=1e-3,1e-2 search.rungs=[100%]", "not before the end"),
        ("lr=1e-3,1e-2 search.rungs=[4ep]", "not before the end"),
        ("lr=1e-3,1e-2 search.rungs=[50%,25%]", "early to late"),
        ("lr=1e-3,1e-2 search.rungs=[3] data.val=0", "no validation set"),
        ("lr=1e-3,1e-2 search.rungs=[3] search.reduction=1", "above 1"),
        ("eval.mode=min,max search.rungs=[3]", "one score"),
        ("lr=1e-3,1e-2 search.rungs=3,6", "search.rungs=[a,b]"),
        ("lr=1e-3,1e-2 search.repeats=[sede]", "Did you mean seed"),
        ("lr=interval(1e-4,1e-1)", "search.trials=N"),
        ("lr=tag(log,interval(0,1e-1)) search.trials=3", "above 0"),
        ("lr=tag(logg,interval(1e-4,1e-1)) search.trials=3", "only tag is log"),
        ("lr=interval(1e-1,1e-4) search.trials=3", "lower to a higher"),
        ("seed=0,1 search.trials=3", "nothing to draw"),
        ("lr=interval(1e-4,1e-1) search.trials=1e9", "10,000"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_made(project, search, words, cure):
    assert cure in search("sweep", "-m", *words.split(), code=2).err
    assert not (project / "sweep").exists()


def test_a_search_needs_a_sweep(project, search):
    assert "Add -m" in search("run", "search.rungs=[3]", code=2).err


def test_a_dry_run_lists_the_runs_and_their_cost(project, search):
    words = [
        "-m",
        "lr=tag(log,interval(1e-4,1e-1))",
        "search.trials=27",
        "search.rungs=[11%,33%]",
        "duration=250ep",
    ]
    *listed, cost = search("sweep", *words, "launcher.dry_run=true").out.splitlines()
    assert (
        len(listed) == 27 and listed[26].startswith("run_26  lr=") and listed[0].endswith("(1,000 updates)")
    )
    assert (
        "27 to update 110, 9 to update 330, 3 to update 1,000. That is 6,960 updates, or 7.0 full runs"
        in cost
    )
    on_slurm = search("sweep", *words, "launcher.dry_run=true", "launcher=slurm")
    assert on_slurm.out.startswith("#!/bin/bash") and on_slurm.out.endswith(f"# {cost}\n")
    assert not (project / "sweep").exists()


def test_csv_keeps_text_as_text_and_the_table_shows_a_last_score_far_from_the_best(project, search):
    search("sweep", "-m", "vars.note='=1+1','a,\"é\"\nb',-3", "duration=10", "eval.every=5")
    table = list(
        csv.DictReader(io.StringIO(project.onward("status", "sweep", "--csv").out.removeprefix("\ufeff")))
    )
    assert [row["vars.note"] for row in table] == ["'=1+1", 'a,"é"\nb', "-3"]
    assert float(table[0]["best"]) == record(project / "sweep/run_0")["best"]["value"]
    assert " last " not in project.onward("status", "sweep").out
    shutil.rmtree(project / "sweep/run_2")
    resume(project, "sweep/run_0", "duration=15", "lr=1", "scheduler=constant")
    last = curves(project / "sweep/run_0")["val/loss"][15]
    assert f" {last:.5g} " in project.onward("status", "sweep").out


def test_mlflow_shows_no_pruned_or_waiting_run_as_failed_and_has_the_figure(project):
    words = ["-m", "lr=3e-3,1e-4", "search.rungs=[3]", "hooks.trouble.at.step2=TERM"]
    (project / ".run_0_2_TERM").touch()
    project.train("sweep", *words, code=143, env=FORKED)
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")

    def synced():
        project.onward("sync", "sweep")
        runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
        return {run.info.run_name: run for run in runs}

    assert synced()["lr=0.003 (sweep/run_0)"].info.status == "SCHEDULED"
    project.onward("resume", "sweep", env=FORKED)
    runs = synced()
    assert {name: (run.info.status, run.data.tags["onward.status"]) for name, run in runs.items()} == {
        "sweep": ("FINISHED", "finished"),
        "lr=0.003 (sweep/run_0)": ("FINISHED", "finished"),
        "[pruned] lr=0.0001 (sweep/run_1)": ("FINISHED", "pruned"),
    }
    scores = client.get_metric_history(runs["lr=0.003 (sweep/run_0)"].info.run_id, "val/loss")
    assert [each.step for each in scores] == [3, 5, 10, 12]
    uploaded = Path(runs["sweep"].info.artifact_uri.removeprefix("file://"), "sweep.png")
    assert uploaded.read_bytes() == (project / "sweep/sweep.png").read_bytes()


def test_a_local_dry_run_of_one_run_is_refused_and_starts_nothing(project):
    assert "Add -m, or launcher=slurm" in project.train("run", "launcher.dry_run=true", code=2).err
    assert not (project / "run").exists()
