"""Names, params, tags, statuses, experiments and sweeps."""

import html
import json
import multiprocessing
import shutil

import pytest

from onward.run import creation
from onward.run.directory import Run
from onward.tracking.mlflow import names

AWKWARD = ["a@b", "a#b", "a_b", "", ".", "..", "../x", "/x", "x/", "x//y", "x/./y", "x/y", "é/损失", "a\nb"]
AWKWARD += ["n" * 300 + "1", "n" * 300 + "2", "𝒳" * 250, "acc (top-1)", "x" * 249 + "/y", "\udcff"]  # noqa: RUF001


def test_names_and_values_that_mlflow_refuses_are_stored_without_collision(trainee, store, sync):
    long = {"first": "v" * 7000 + "1", "second": "v" * 7000 + "2"}
    config = {"long": long, "odd": {name: index for index, name in enumerate(AWKWARD[:-1])}}
    job = trainee(config=config).start().log(1, {name: index for index, name in enumerate(AWKWARD)}).end()
    assert sync(job.run)
    data = store.of(job.run).data
    assert sorted(data.metrics.values()) == list(range(len(AWKWARD)))
    assert {"a_b", "x/y", "é/损失"} < set(data.metrics)
    assert len([name for name in data.params if name.startswith("odd.")]) == len(AWKWARD) - 1
    assert data.params["long.first"] != data.params["long.second"]


def test_a_param_that_changes_on_resume_keeps_every_value(trainee, store, sync):
    job = trainee()
    for lr in (0.1, 0.2, 0.2, 0.1):
        job.run.change_config({**job.run.stored_config(), "lr": lr})
        assert sync(job.start().end("paused").run)
    assert store.of(job.run).data.params == {"run.name": "toy", "lr": "0.1", "lr.v2": "0.2", "lr.v3": "0.1"}


def test_a_later_value_does_not_take_the_name_of_a_real_param():
    assert names.changed_params({"a": "2", "a.v2": "x"}, {"a": "1"}) == {"a.v3": "2", "a.v2": "x"}
    assert names.changed_params({"a": "2", "a.v2": "x"}, {"a": "1", "a.v2": "x", "a.v3": "2"}) == {}


def test_statuses_are_true_through_every_kind_of_end(trainee, store, sync):
    def seen():
        assert sync(job.run)
        found = store.of(job.run)
        return found.info.status, found.data.tags["onward.status"]

    job = trainee(git_commit="abc123")
    assert seen() == ("SCHEDULED", "queued")
    for how, shown in {
        "paused": "KILLED",
        "lost": "KILLED",
        "failed": "FAILED",
        "finished": "FINISHED",
    }.items():
        job.start()
        assert seen() == ("RUNNING", "running")
        job.end(how)
        assert seen() == (shown, how)
    found, attempt = store.of(job.run), job.run.read().attempts[-1]
    assert found.info.end_time == int(attempt.heartbeat * 1000)
    expected = {"mlflow.source.git.commit": "abc123", "onward.host": attempt.host, "onward.attempts": "4"}
    assert expected.items() < found.data.tags.items()


def test_secrets_from_the_environment_reach_no_file(trainee, store, sync, project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hub-secret-1")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "mlflow-secret-2")
    job = trainee(config={"token": "${oc.env:HUB_TOKEN}"}, command="train token=hub-secret-1").start().end()
    job.run.logs.mkdir()
    job.run.log_file().write_text("refused hub-secret-1, mlflow-secret-2 and https://me:url-secret-3@host\n")
    sync(job.run)
    assert store.of(job.run).data.params["token"] == "${oc.env:HUB_TOKEN}"
    assert store.artifact(job.run, "logs/rank_0.log").startswith(b"refused")
    for path in [project / "mlflow.db", *filter(lambda p: p.is_file(), (project / "mlruns").rglob("*"))]:
        assert b"-secret-" not in path.read_bytes(), path


def test_an_experiment_is_named_as_typed_whatever_mlflows_variables_say(trainee, store, sync, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "other")
    name = "it's 100% `odd\" ../.."
    sync((job := trainee(config={"mlflow": {"experiment": name}}).start().end()).run)
    experiment = store.client.get_experiment(store.of(job.run).info.experiment_id)
    assert experiment.name == name
    assert experiment.tags["mlflow.experimentKind"] == "custom_model_development"


def test_a_run_follows_a_changed_experiment_setting_but_not_a_rename(trainee, store, sync):
    sync((job := trainee().start().train(1, 2).end("paused")).run)
    store.client.rename_experiment(store.of(job.run).info.experiment_id, "renamed")
    sync(job.run)
    assert len(store.runs()) == 1
    job.run.change_config({**job.run.stored_config(), "mlflow": {"experiment": "next"}})
    sync(job.run)
    assert store.client.get_experiment(store.of(job.run).info.experiment_id).name == "next"
    assert store.curve(job.run) == [(1, 1.0), (2, 2.0)]


@pytest.mark.parametrize("deleted", ["run", "experiment"])
def test_what_was_deleted_stays_deleted_until_it_trains_again(trainee, store, sync, said, deleted):
    sync((job := trainee().start().train(1, 2).end("paused")).run)
    info = store.of(job.run).info
    store.client.delete_run(info.run_id) if deleted == "run" else store.client.delete_experiment(
        info.experiment_id
    )
    assert sync(job.run)
    assert store.runs() == []
    assert "deleted in MLflow" in said[-1]
    assert sync(job.start(2).train(3, 3).end().run)
    assert store.curve(job.run) == [(1, 1.0), (2, 2.0), (3, 3.0)]
    name = store.client.get_experiment(store.of(job.run).info.experiment_id).name
    assert name == {"run": "toy", "experiment": "toy (2)"}[deleted]


@pytest.fixture
def sweep(project):
    (project / "runs" / "sweep_0").mkdir(parents=True)
    return creation.open_sweep(project / "runs" / "sweep_0", "toy")


def test_a_sweeps_status_is_what_its_runs_add_up_to(trainee, store, sync, project, sweep):
    def seen(*runs):
        assert sync(*runs)
        (parent,) = store.runs(f"tags.`onward.sweep` = '{sweep['id']}'")
        assert {store.of(run).data.tags["mlflow.parentRunId"] for run in runs} == {parent.info.run_id}
        return parent.info.status

    first, second = (
        trainee(f"sweep_0/run_{i}", {"run": {"name": f"model_{i}"}}, sweep=sweep) for i in (0, 1)
    )
    assert seen(first.start().run) == "RUNNING"
    assert seen(first.end().run) == "SCHEDULED"
    assert seen(first.run, second.start().end("lost").run) == "KILLED"
    assert seen(second.start().end("failed").run) == "FAILED"
    assert seen(second.start().run) == "RUNNING"
    assert seen(Run(shutil.move(second.end().run.path, project / "elsewhere"))) == "FINISHED"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sixteen_runs_starting_together_make_one_store_and_one_parent(
    trainee, sync, reader, project, empty_store, sweep
):
    def mirror(run):
        barrier.wait()
        assert sync(run)

    runs = [trainee(f"sweep_0/run_{i}", sweep=sweep).start().train(1, 3, i).end().run for i in range(16)]
    (project / "mlflow.db.new").write_bytes(b"left by a process that was killed while it made the store")
    context = multiprocessing.get_context("fork")  # mlflow is imported already
    barrier = context.Barrier(len(runs))
    processes = [context.Process(target=mirror, args=[run]) for run in runs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 16
    store = reader(f"sqlite:///{project / 'mlflow.db'}")
    assert [each.info.status for each in store.runs()] == ["FINISHED"] * 17
    assert [store.curve(run)[-1] for run in runs] == [(3, 3 * i) for i in range(16)]


def test_the_best_score_sorts_as_status_does_and_has_the_same_curve_after_a_kill(trainee, store, sync):
    scores = {1: 0.5, 2: 0.9, 3: 0.7, 4: 0.95, 5: 0.1}
    job = trainee(config={"eval": {"metric": "val/accuracy", "mode": "max"}})
    for first, last, how in ((1, 3, "lost"), (2, 5, "finished")):
        job.start(first - 1)
        for step in range(first, last + 1):
            job.log(step, {"val/loss": 1.0, "val/accuracy": scores[step]})
        assert sync(job.end(how).run)
    assert store.curve(job.run, "best/val/accuracy") == [(1, 0.5), (2, 0.9), (4, 0.95)]


def test_the_name_tells_the_status_and_a_tag_the_current_rate_until_someone_renames_it(trainee, store, sync):
    job = trainee().start().end("paused")
    assert sync(job.run) and store.of(job.run).info.run_name == "[paused] run_0"
    job.run.change_config({**job.run.stored_config(), "lr": 0.05})
    assert sync(job.start().end().run)
    (found,) = store.runs("tags.lr = '0.05'")
    assert found.info.run_name == "run_0"
    store.client.update_run(found.info.run_id, name="my best")
    store.client.set_tag(found.info.run_id, "mlflow.note.content", "my notes")
    assert sync(job.start().end("failed").run)
    found = store.of(job.run)
    assert (found.info.run_name, found.data.tags["mlflow.note.content"]) == ("my best", "my notes")


def test_a_run_that_release_1_mirrored_keeps_its_id_and_gains_the_derived_curves(trainee, store, sync):
    job = trainee().start().train(1, 3).end("paused")
    attempt = job.run.read().attempts[0]
    cursor = {"attempt": attempt.id, "started": attempt.started, "step": 3, "rewrites": []}
    tags = {"onward.id": job.run.read().id, "onward.cursor": json.dumps(cursor), "onward.experiment": "None"}
    old = store.client.create_run(
        store.client.create_experiment("toy"), tags=tags, run_name="run_0"
    ).info.run_id
    for step in (1, 2, 3):
        store.client.log_metric(old, "train/loss", step, step=step)
    assert sync(job.start(3).train(4, 4).end().run)
    (found,) = store.runs()
    assert found.info.run_id == old and "onward.cursor" not in found.data.tags
    assert store.curve(old) == store.curve(old, "loss/train") == [(step, step) for step in (1, 2, 3, 4)]


def test_an_error_stays_text_in_the_description(trainee, store, sync):
    job = trainee().start()
    with job.run.editing() as record:
        record.attempts[-1].error = "ValueError: <img src=x> [a](http://b) *c*"
    assert sync(job.end("failed").run)
    note = store.of(job.run).data.tags["mlflow.note.content"]
    assert "ValueError: <img src=x> [a](http://b) *c*" in html.unescape(note)
    assert not {"<", "["} & set(note)
