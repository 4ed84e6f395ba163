"""A sweep's figure, and a search as MLflow shows it."""

from pathlib import Path

from mlflow import MlflowClient

from onward.runs import ranking, rungs
from onward.tracking import figure
from support.searches import arrive, waiting_sweep


def decided(path, scores, **options):
    sweep = waiting_sweep(path, len(scores), **options)
    for number, score in enumerate(scores):
        arrive(sweep.run(f"run_{number}"), score)
    rungs.advance(sweep)
    return sweep


def test_pruned_runs_are_fainter_and_one_that_blew_up_flattens_nothing(tmp_path):
    def values(number):
        return {"lr": 10.0**-number, "note": ["$\\nonsense{$", "名"][number % 2]}

    sweep = decided(tmp_path / "sweep", [1e9, 2.0, 1.0, 3.0, None, 2.5, 2.6, 2.7, 2.8], values=values)
    figure.renew(sweep)
    assert sweep.figure.read_bytes().startswith(b"\x89PNG")
    drawn = figure.draw(sweep, ranking.rank(sweep.path, sweep.records(), sweep.plan()))
    _, curves, by_rate, by_note = drawn.axes
    faint = {line.get_ydata()[0] for line in curves.lines if line.get_alpha() < 0.5}
    assert {1e9, 3.0, 2.6} < faint and not faint & {1.0, 2.0, 2.5}
    assert curves.get_ylim()[1] < 10 and by_rate.get_xscale() == "log"
    assert (0.01, 1.0) in [tuple(line.get_xydata()[0]) for line in by_rate.lines]
    assert by_note.get_xlabel() == "note"


def test_mlflow_shows_no_pruned_or_waiting_run_as_failed_and_has_the_figure(project):
    words = ["-m", "lr=3e-2,1e-4", "search.rungs=[3]", "hooks.trouble.at.step2=TERM"]
    (project / ".run_0_2_TERM").touch()
    project.train("sweep", *words, code=143, env={"FORKED_RUNS": "0"})
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")

    def synced():
        project.onward("sync", "sweep")
        runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
        return {run.info.run_name: run for run in runs}

    assert synced()["sweep/run_0"].info.status == "SCHEDULED"
    project.onward("resume", "sweep", env={"FORKED_RUNS": "0"})
    runs = synced()
    assert {name: (run.info.status, run.data.tags["onward.status"]) for name, run in runs.items()} == {
        "sweep": ("FINISHED", "finished"),
        "sweep/run_0": ("FINISHED", "finished"),
        "sweep/run_1": ("FINISHED", "pruned"),
    }
    assert [each.step for each in client.get_metric_history(runs["sweep/run_0"].info.run_id, "val/loss")] == [
        3,
        5,
        10,
        12,
    ]
    uploaded = Path(runs["sweep"].info.artifact_uri.removeprefix("file://"), "sweep.png")
    assert uploaded.read_bytes() == (project / "sweep/sweep.png").read_bytes()
