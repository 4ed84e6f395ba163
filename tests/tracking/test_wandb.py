"""W&B's real client, offline and against a stand-in for its server."""

import json
import os
import shutil
import signal
import struct
from contextlib import closing
from importlib import import_module

import pytest
from PIL import Image

import support
from onward.run.directory import Run
from onward.tracking import destinations
from onward.tracking.syncing import Sync
from support import wait_for, wandb_server
from support.commands import Project

pytestmark = pytest.mark.slow


def line(first, last, scale=1.0):
    return [(step, scale * step) for step in range(first, last + 1)]


@pytest.fixture
def server(project, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with wandb_server.serving() as running:
        for name, value in wandb_server.variables(running, project).items():
            monkeypatch.setenv(name, value)
        import wandb

        yield running
        wandb.teardown()


@pytest.fixture
def commands(project, server, tmp_path_factory):
    shutil.copytree(support.PROJECT, project, dirs_exist_ok=True)
    with closing(Project(project, tmp_path_factory.mktemp("output"))) as opened:
        yield opened


def write_media(run, name, step, content):
    path = run.media / name / f"step_{step:08d}.{'txt' if isinstance(content, str) else 'png'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else content.save(path)
    return path


def at_step(job, step):
    with job.run.editing() as record:
        record.step = step
    return job


def offline_rows(run):
    """From the client's log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = (run.path / "wandb").glob("offline-run-*/*.wandb")
    data, at, pieces, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            items, pieces = Record.FromString(pieces).history.item, b""
            rows.append(
                {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}
            )
    return [row for row in rows if row]


def test_a_kill_and_a_pause_before_an_evaluation_leave_one_run_with_each_point_once(
    trainee, server, sync, capfd
):
    config = {"vars": {"api_key": "hunter2hunter2"}, "mirrors": [{"_target_": "wandb", "project": "mine"}]}
    job = trainee(config=config).start().train(1, 8)
    image = write_media(job.run, "pictures/red", 3, Image.new("RGB", (4, 2), "red"))
    write_media(job.run, "sample", 10, "<b>hunter2hunter2")
    assert sync(at_step(job, 8).end("lost").run, to="wandb")
    assert sync(at_step(job.start(5).train(6, 10), 10).end("paused").run, to="wandb")
    (stored,) = server.runs.values()
    assert stored.summary["onward/status"] == "paused" and stored.summary["train/loss"] == 10
    job.start(10).log(10, {"val/loss": 0.5}).train(11, 12).log(12, {"val/loss": 0.25})
    assert sync(at_step(job, 12).end().run, to="wandb") and sync(job.run, to="wandb")
    assert list(server.runs) == [job.run.read().id]
    assert stored.curve() == line(1, 12) and stored.curve("val/loss") == [(10, 0.5), (12, 0.25)]
    assert stored.exit_codes == [255, 255, 0, 0] and stored.summary["onward/status"] == "finished"
    assert stored.config["lr"] == 0.1 and stored.fields["project"] == "mine"
    ((step, shown),) = stored.curve("pictures/red")
    assert step == 3 and stored.files[shown["path"]] == image.read_bytes()
    ((step, shown),) = stored.curve("sample")
    assert step == 10 and b"&lt;b&gt;" in stored.files[shown["path"]]
    assert b"hunter2" not in server.received and "WARNING" not in capfd.readouterr().err


@pytest.mark.exhaustive
def test_other_settings_supersede_a_run_only_if_they_undo_rows_that_were_sent(trainee, server, sync):
    job = trainee().start().train(1, 8)
    with closing(Sync(destinations.named("wandb"), following=True)) as following:
        following.update([job.run])
        job.end("lost").start(7, rewrite=True).train(8, 9, 2.0)
        following.update([job.run])
        assert len(server.runs) == 1 and not following.failed
    job.end("lost").run.change_config({**job.run.stored_config(), "lr": 0.5})
    job.start(5, rewrite=True).train(6, 7, 3.0).end()
    assert sync(job.run, to="wandb") and sync(job.run, to="wandb")
    old, new = server.runs.values()
    assert old.curve() == [*line(1, 7), (8, 16.0)] and old.fields["displayName"] == "run_0 (superseded)"
    assert old.summary["onward/successor"] == new.fields["name"] and old.config["lr"] == 0.1
    assert new.curve() == line(1, 5) + line(6, 7, 3.0) and new.config["lr"] == 0.5


def test_offline_a_run_has_one_folder_with_all_of_it(trainee, server, sync, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY")
    job = trainee().start().train(1, 8).end("lost")
    assert sync(job.run, to="wandb")
    assert len(offline_rows(job.run)) == 8
    job.start(5, rewrite=True).train(6, 7, 2.0).log(7, {"val/loss": 0.5}).end()
    assert sync(job.run, to="wandb")
    rows = offline_rows(job.run)
    assert [(row["_step"], row["train/loss"]) for row in rows] == line(1, 5) + line(6, 7, 2.0)
    assert rows[-1]["val/loss"] == 0.5 and not server.received


@pytest.mark.exhaustive
def test_points_that_the_server_refuses_are_reported_and_sent_by_the_next_sync(trainee, server, sync):
    job = trainee().start().train(1, 4).end()
    server.stream_code = 403
    assert not sync(job.run, to="wandb")
    server.stream_code = 200
    assert sync(job.run, to="wandb")
    assert [each.curve() for each in server.runs.values()] == [line(1, 4)]


@pytest.mark.exhaustive
def test_a_server_that_was_down_at_first_is_filled_by_the_same_process(trainee, server, sync, monkeypatch):
    job = trainee().start().train(1, 4).end()
    server.query_code = 503
    with monkeypatch.context() as patch:
        patch.setitem(import_module("onward.tracking.wandb")._SETTINGS, "init_timeout", 1)
        assert not sync(job.run, to="wandb") and not sync(job.run, to="wandb")
    server.query_code = 200
    assert sync(job.run, to="wandb")
    assert [(each.curve(), each.exit_codes) for each in server.runs.values()] == [(line(1, 4), [0])]


def test_a_missing_key_is_one_line_for_all_runs(trainee, server, sync, said, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    assert not sync(*(trainee(f"run_{n}").start().train(1, 2).end().run for n in range(2)), to="wandb")
    assert len(said) == 1 and "wandb login" in said[0] and not server.runs


def assert_filled(server, path):
    stored = server.runs[Run(path).read().id]
    for name, curve in support.curves(path).items():
        assert stored.curve(name) == list(curve.items())
    assert stored.summary["onward/status"] == "finished" and stored.exit_codes[-1] == 0
    return stored


@pytest.mark.exhaustive
def test_a_run_that_is_paused_and_killed_is_mirrored_as_it_trains(commands, server):
    trouble = ("hooks.trouble.at.step5=TERM", "hooks.trouble.at.step11=KILL")
    commands.train("run", "mirrors=[wandb]", *trouble, code=None)
    commands.onward("resume", "run", code=None)
    assert "behind" not in commands.onward("resume", "run").text
    assert_filled(server, "run")
    assert len(server.runs) == 1


@pytest.mark.exhaustive
def test_a_sweeps_runs_are_one_group(commands, server, project):
    commands.onward("train", "experiment=tiny", "-m", "lr=0.01,0.02", "mirrors=[wandb]")
    stored = [assert_filled(server, path) for path in sorted(project.glob("runs/*/sweep_0/run_*"))]
    (group,) = {each.fields["groupName"] for each in stored}
    assert "sweep_0" in group and len(server.runs) == 2
    assert [each.fields["displayName"].split()[0] for each in stored] == ["lr=0.01", "lr=0.02"]


@pytest.mark.exhaustive
def test_a_run_without_a_key_says_so_once_and_a_follower_fills_it(commands, server):
    no_key = {"WANDB_API_KEY": ""}
    paused = commands.train("run", "mirrors=[wandb]", "hooks.trouble.at.step7=TERM", env=no_key, code=None)
    assert paused.text.count("wandb login") == 1 and Run("run").read().status == "paused"
    follower = commands.start("sync", "run", "--to", "wandb", "--follow")
    wait_for(lambda: any(each.exit_codes for each in server.runs.values()))
    commands.onward("resume", "run", env=no_key)
    follower.wait()
    assert_filled(server, "run")


@pytest.mark.exhaustive
def test_a_follower_keeps_one_session_and_one_that_is_killed_is_replaced(commands, server, trainee):
    job = trainee().start().train(1, 4)
    follower = commands.start("sync", "--to", "wandb", "--follow")
    wait_for(lambda: any(each.rows for each in server.runs.values()))
    (stored,) = server.runs.values()
    job.train(5, 8)
    wait_for(lambda: len(stored.rows) == 7)
    assert not stored.exit_codes
    os.kill(follower.pid, signal.SIGKILL)
    follower.wait(-signal.SIGKILL)
    job.train(9, 12).end()
    commands.onward("sync", job.run.path, "--to", "wandb", "--follow")
    assert stored.curve() == line(1, 12)
