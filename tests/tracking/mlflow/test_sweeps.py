"""What MLflow is told of a sweep, of a superseded run and of a run's params, against what `onward status` says."""

import html
import json

from onward.search import ranking, rungs, varying
from onward.search.sweep import Axes
from onward.tracking import figure
from onward.tracking.mlflow import ui
from support.searches import arrive, ended_sweep, waiting_sweep

LUCKY = {0.1: [1.0, 9.0], 0.2: [4.0, 2.0, ("failed", 0.5)]}


def runs_of(sweep):
    return [sweep.run(name) for name in sweep.records()]


def note_of(found):
    return html.unescape(found.data.tags["mlflow.note.content"])


def table_of(store):
    (parent,) = store.runs("tags.`onward.sweep` LIKE '%'")
    lines = [line for line in note_of(parent).splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_the_list_and_the_table_lead_with_the_best_mean(project, store, sync):
    sweep = ended_sweep(project / "sweep_0", LUCKY)
    assert sync(*runs_of(sweep))
    ui.first_page(sweep.run("run_4"), store.uri)
    experiment = store.client.get_experiment_by_name("grid")
    view = json.loads(experiment.tags["mlflow.sharedViewState.onward"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    parent, *listed = store.client.search_runs([experiment.experiment_id], order_by=[order])
    assert [each.info.run_name[-2] for each in listed] == list("32401")
    assert [each.data.tags.get("onward.mean") for each in listed] == ["3", "3", None, "5", "5"]
    assert parent.data.metrics == {"best/val/loss": 2.0, "mean/val/loss": 3.0}
    assert note_of(parent).startswith("**Winner: run_3, the best run of lr=0.2.**")
    assert table_of(store)[1:3] == [["0.2", "3", "1.4", "2 of 3"], ["0.1", "5", "5.7", "2"]]


def test_the_figure_draws_means_and_names_the_winner(tmp_path):
    sweep = ended_sweep(tmp_path / "sweep", LUCKY)
    for run in runs_of(sweep):
        metrics = {"train/loss": 1.0, "val/loss": run.read().best["value"]}
        run.journal.write_text(json.dumps({"step": 10, "time": 0, "metrics": metrics}) + "\n")
    drawn = figure.draw(sweep, ranking.rank(sweep, sweep.records()))
    _, curves, by_rate = drawn.axes
    assert sorted(line.get_ydata()[0] for line in curves.lines) == [3.0, 5.0]
    assert sorted(line.get_ydata()[0] for line in by_rate.lines) == [3.0, 5.0]
    assert [each.get_text() for each in drawn.legends[0].texts] == ["lr=0.2 (2 of 3 runs)", "lr=0.1 (2 runs)"]
    assert "Winner: run_3" in drawn.get_suptitle()


def test_the_table_has_the_status_of_a_killed_run_and_of_one_at_a_rung(project, store, sync):
    sweep = waiting_sweep(project / "sweep_0", 2)
    arrive(sweep.run("run_0"), 1.0)
    arrive(sweep.run("run_1"), 2.0)
    with sweep.run("run_1").editing() as record:
        record.status, record.trial.arrivals = "running", []
    rungs.advance(sweep)
    assert sync(*runs_of(sweep))
    assert [(row[0], row[-1]) for row in table_of(store)[1:]] == [("run_0", "waiting"), ("run_1", "lost")]


def test_a_run_is_named_and_tagged_by_the_option_that_was_typed(project, store, sync):
    sweep = ended_sweep(project / "sweep_0", {0.1: [1.0], 0.2: [2.0]})
    options = {"run_0": {"experiment": "slow"}, "run_1": {"experiment": "fast"}}
    sweep.update(swept={})  # as it is before a launch has noted its runs
    varying.note(sweep, Axes(options=options, followers=["lr"]))
    assert sync(*runs_of(sweep))
    (found,) = store.runs("tags.experiment = 'fast'")
    assert found.info.run_name == "experiment=fast (sweep_0/run_1)"
    assert table_of(store)[0] == ["Run", "experiment", "Best val/loss", "Status"]


def test_a_run_that_is_synced_while_queued_and_then_superseded_keeps_its_own_settings(trainee, store, sync):
    job = trainee().start().train(1, 8).end("lost")
    assert sync(job.run)
    old_id = job.run.read().mlflow_run_id
    with job.run.editing() as record:
        record.status = "queued"
    job.run.change_config({**job.run.stored_config(), "lr": 0.5})
    assert sync(job.run)
    assert b"lr: 0.1" in store.artifact(job.run, "config.yaml")
    assert sync(job.start(5, rewrite=True).train(6, 10, 2.0).end().run)
    old, new = store.client.get_run(old_id), store.of(job.run)
    assert old.data.params == {"lr": "0.1", "run.name": "toy"} and old.data.tags.get("lr", "0.1") == "0.1"
    assert note_of(old).startswith("**Superseded** by [run_0]") and new.info.run_id in note_of(old)
    assert new.data.params["lr"] == "0.5" and b"lr: 0.5" in store.artifact(job.run, "config.yaml")


def test_launcher_keys_that_are_not_used_are_no_params(trainee, store, sync):
    given = {"ranks": 1, "partition": "gpu", "qos": None, "setup": [], "sbatch": {"exclusive": True}}
    used = {"local": ["kind", "ranks"], "slurm": ["kind", "partition", "ranks", "sbatch.exclusive"]}
    for kind, keys in used.items():
        job = trainee(kind, {"launcher": {"kind": kind, **given}}).start().end()
        assert sync(job.run)
        params = store.of(job.run).data.params
        assert sorted(key[9:] for key in params if key.startswith("launcher.")) == keys


def test_kept_warnings_are_in_the_description(trainee, store, sync):
    job = trainee().start()
    with job.run.editing() as record:
        record.warnings = ["3 samples were skipped."]
    assert sync(job.run) and "3 samples were skipped." in note_of(store.of(job.run))
    job.end()
