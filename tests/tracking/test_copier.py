"""Each point reaches a tracker once, whatever happens to the journal."""

import itertools
import math
import shutil
import sys

import pytest

from onward.run import creation, journal
from onward.run.directory import Run
from onward.tracking import copier, destinations
from support import toy_tracker


def line(first, last, scale=1.0):
    return [(step, scale * step) for step in range(first, last + 1)]


def follow(run, name="mlflow"):
    """One copier for many passes, as the side process keeps."""
    destination, activity = destinations.named(name), copier.Activity()
    kept = copier.Copier(run, destination.connect(destination.address(run), activity)(run), activity)
    return lambda: kept.update(run.read().status)


@pytest.mark.parametrize("live", [False, True])
def test_save_at_5_kill_at_8_and_resume_keeps_each_steps_first_value(tracked, live):
    job = tracked.trainee().start().train(1, 8).log(8, {"speed/rate": 1.0})
    update = follow(job.run, tracked.name) if live else lambda: tracked.sync(job.run)
    update()
    # The journal regrows past the old offset, with other bytes, before the mirror looks again.
    job.end("lost").start(5).train(6, 7, 1 / 3).log(7, {"speed/rate": 2.0, "val/loss": 7.5})
    job.train(8, 12, 1 / 3).log(12, {"speed/rate": 3.0}).end()
    update()
    update()
    assert tracked.curve(job.run) == line(1, 8) + line(9, 12, 1 / 3)
    assert tracked.curve(job.run, "speed/rate") == [(8, 1.0), (12, 3.0)]
    assert tracked.curve(job.run, "val/loss") == [(7, 7.5)]
    assert tracked.count(job.run) == 1 and tracked.shown(job.run)["status"] == "finished"


def test_lines_read_while_another_attempt_cuts_the_journal_are_dropped(tracked, monkeypatch):
    job = tracked.trainee().start().train(1, 8)
    update = follow(job.run, tracked.name)
    update()
    read = journal.read

    def read_after_a_resume(*arguments):
        monkeypatch.setattr(journal, "read", read)
        job.end("lost").start(5).train(6, 12, 2.0)
        return read(*arguments)

    job.train(9, 9)
    monkeypatch.setattr(journal, "read", read_after_a_resume)
    update()
    assert tracked.curve(job.run) == line(1, 8)
    job.end()
    update()
    assert tracked.curve(job.run) == line(1, 8) + line(9, 12, 2.0)


@pytest.mark.parametrize("live", [False, True])
def test_an_override_that_undoes_mirrored_steps_takes_them_back(tracked, live):
    job = tracked.trainee().start().train(1, 8)
    update = follow(job.run, tracked.name) if live else lambda: tracked.sync(job.run)
    update()
    job.end("lost").run.change_config({**job.run.stored_config(), "lr": 0.5})
    job.start(5, rewrite=True).train(6, 7, 2.0).end()
    update()
    update()
    assert tracked.curve(job.run) == line(1, 5) + line(6, 7, 2.0)
    assert tracked.shown(job.run) == {"status": "finished", "lr": 0.5, "sweep": None}


def test_a_sweeps_runs_are_grouped_each_with_its_own_curve_status_and_files(tracked, project):
    (project / "runs/sweep_0").mkdir(parents=True)
    sweep = creation.open_sweep(project / "runs/sweep_0", "toy")
    ends = ["finished", "lost", "failed"]
    jobs = [tracked.trainee(f"sweep_0/run_{n}", sweep=sweep).start().train(1, 3, n) for n in range(3)]
    jobs[0].run.media.mkdir()
    (jobs[0].run.media / "note.txt").write_text("words")
    runs = [job.end(how).run for job, how in zip(jobs, ends, strict=True)]
    assert tracked.sync(*runs)
    assert [tracked.curve(run) for run in runs] == [line(1, 3, n) for n in range(3)]
    assert [tracked.shown(run) for run in runs] == [
        {"status": how, "lr": 0.1, "sweep": "sweep_0"} for how in ends
    ]
    assert ["media/note.txt" in tracked.files(run) for run in runs] == [True, False, False]


def test_a_tracker_that_has_lost_its_last_points_but_not_its_cursor_gets_them_again(
    trainee, toy, sync, project
):
    job = trainee(config={"mirrors": [toy]}).start().train(1, 400).end()
    assert sync(job.run, to="toy.Folder")
    (file,) = project.glob("toy/*/points.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:10]))
    assert sync(job.run, to="toy.Folder")
    assert toy_tracker.curve(project / "toy", job.run) == line(1, 400)


@pytest.mark.parametrize("live", [False, True])
def test_an_override_that_undoes_mirrored_steps_fills_a_new_mlflow_run(trainee, store, sync, live):
    job = trainee().start().train(1, 8)
    update = follow(job.run) if live else lambda: sync(job.run)
    update()
    old = job.run.read().mlflow_run_id
    job.end("lost").start(5, rewrite=True).train(6, 10, 2.0).end()
    update()
    update()
    assert store.curve(job.run) == line(1, 5) + line(6, 10, 2.0)
    assert store.of(job.run).info.run_id == job.run.read().mlflow_run_id != old
    info = store.client.get_run(old).info
    assert (info.run_name, info.status) == ("run_0 (superseded)", "KILLED")
    assert store.curve(old) == line(1, 8)
    assert len(store.runs()) == 2


def test_a_rewrite_waits_for_the_journal_to_be_cut(tracked):
    job = tracked.trainee().start().train(1, 8).end("lost")
    tracked.sync(job.run)
    with job.run.editing() as record:
        record.rewrites.append(5)
    tracked.sync(job.run)
    tracked.sync(job.start(5).train(6, 10, 2.0).end().run)
    assert tracked.curve(job.run) == line(1, 5) + line(6, 10, 2.0)


def test_an_override_of_steps_that_were_never_mirrored_keeps_the_run(tracked):
    job = tracked.trainee().start().train(1, 5)
    tracked.sync(job.run)
    job.train(6, 8).end("lost").start(5, rewrite=True).train(6, 10, 2.0)
    tracked.sync(job.run)
    tracked.sync(job.end().run)
    assert tracked.curve(job.run) == line(1, 5) + line(6, 10, 2.0)
    assert tracked.count(job.run) == 1


@pytest.mark.slow
def test_a_long_history_is_not_read_again(trainee, store, sync, monkeypatch):
    job = trainee().start().train(1, 25_000)
    sync(job.run)
    job.end("lost").start(24_990).train(24_991, 25_010).end()
    seen, read = [], journal.read
    monkeypatch.setattr(journal, "read", lambda *a: (seen.append(each) or each for each in read(*a)))
    sync(job.run)
    assert 20 <= len(seen) < 200
    assert store.curve(job.run) == line(1, 25_010)


def test_bisection_never_skips_a_line_of_the_step(tmp_path):
    path = tmp_path / "metrics.jsonl"
    writer = journal.Journal(path)
    starts = {}
    for number in range(3000):
        starts.setdefault(number // 3, writer.size)
        writer.append({"step": number // 3, "time": 0, "metrics": {"x" * (number % 700): 1}})
    writer.close()
    content = path.read_bytes()
    for step, start in starts.items():
        offset = copier.offset_of(path, step)
        assert start - 8000 < offset <= start
        assert offset == 0 or content[offset - 1 : offset] == b"\n"


def test_values_that_are_not_finite_are_stored_as_mlflow_stores_them(trainee, store, sync):
    job = trainee().start()
    for step, value in enumerate([1.5, math.inf, -math.inf, 0.0, math.nan]):
        job.log(step, {"train/loss": value})
        assert sync(job.run)
    *numbers, (step, last) = store.curve(job.run)
    assert numbers == [(0, 1.5), (1, sys.float_info.max), (2, -sys.float_info.max), (3, 0.0)]
    assert step == 4 and math.isnan(last)


@pytest.mark.parametrize("calls", range(1, 5))
def test_a_mirror_that_dies_between_two_transactions_leaves_each_point_once(
    trainee, store, sync, monkeypatch, calls
):
    """MLflow commits a batch's points before its tags, and a wide line in several parts."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    def die_after_the_points(self, run_id, metrics, params, tags):
        if metrics and next(counter) == calls:
            log_batch(self, run_id, metrics, [], [])
            raise RuntimeError("killed")
        log_batch(self, run_id, metrics, params, tags)

    counter = itertools.count(1)
    log_batch = SqlAlchemyStore.log_batch
    wide = {f"layer_{i}": float(i) for i in range(1100)}
    job = trainee().start().train(1, 5).log(5, wide).train(6, 8).end("lost")
    monkeypatch.setattr(SqlAlchemyStore, "log_batch", die_after_the_points)
    assert not sync(job.run)
    assert sync(job.run)
    assert sync(job.start(5).train(6, 10).end().run)
    assert store.curve(job.run) == line(1, 10)
    assert store.of(job.run).data.metrics == {**wide, "train/loss": 10.0, "loss/train": 10.0}
    assert store.curve(job.run, "layer_0") == [(5, 0.0)]


def test_a_lost_store_is_rebuilt_and_another_is_filled(trainee, store, sync, reader, project, empty_store):
    job = trainee().start().train(1, 4).save(4).end()
    sync(job.run)
    shutil.copy(empty_store, project)
    shutil.rmtree(project / "mlruns")
    sync(job.run)
    own = job.run.read().mlflow_run_id
    other = reader(f"sqlite:///{shutil.copy(empty_store, project / 'other.db')}")
    assert sync(job.run, uri=other.uri)
    assert sync(job.run, uri=other.uri)
    assert job.run.read().mlflow_run_id == own == store.of(job.run).info.run_id
    for filled in (store, other):
        assert filled.curve(job.run) == line(1, 4)
        assert "checkpoints/step_00000004/model.safetensors" in filled.artifacts(job.run)
        assert len(filled.runs()) == 1


def test_an_old_copy_of_a_run_does_not_set_mlflow_back(trainee, store, sync, project):
    job = trainee().start().train(1, 8).end("paused")
    sync(job.run)
    backup = Run(shutil.copytree(job.run.path, project / "backup"))
    job.start(5, rewrite=True).train(6, 10, 2.0).end()
    assert sync(job.run, backup)
    assert store.of(job.run).info.status == "FINISHED"
    assert store.curve(job.run) == line(1, 5) + line(6, 10, 2.0)
    assert len(store.runs()) == 2


def test_a_secret_that_a_resume_took_out_of_the_config_stays_concealed(trainee):
    job = trainee(config={"vars": {"password": "made-up-secret"}}).start().train(1, 2).end("paused")
    job.run.change_config({**job.run.config(), "vars": {}})
    run = copier.read_run(job.run, "paused")
    assert run.conceal("made-up-secret was denied") == "*** was denied"
    assert "made-up-secret" not in repr(run.settings)
