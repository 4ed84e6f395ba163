"""Disks that falter, fill up or turn read-only."""

import errno
import json
import os
import pickle
import resource
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from onward.errors import RunError
from onward.run import disk, journal
from onward.run.directory import Run, find_runs
from support import assert_same, curves, disk_faults, record, saved_steps, wait_for
from support.training import Calls, fit, net, pause_at, paused

SETTINGS = {"duration": 12, "checkpoint": {"every": 3, "keep_last": 1}, "eval": {"every": 4}}
_SEARCH = os.environ["PATH"]


def until_finished(attempt, run):
    """Start again after each failure, which must be one that a launcher would retry."""
    for _ in range(20):
        try:
            return attempt()
        except SystemExit:
            continue
        except (RunError, OSError):
            last = record(run)["attempts"][-1]
            assert last["status"] == "failed" and last["transient"], last["error"]
    pytest.fail("the run never finished")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))])
def test_passing_faults_change_no_bit_and_lose_no_point(seed):
    def attempt():
        with disk_faults.injected("run", chance.pop(), 0.06) as faults:
            counts.append(faults.counts)
            fit("run", hooks=[pause_at(5)], **SETTINGS)

    chance, counts = [seed * 100 + n for n in range(20)], []
    fit("unbroken", hooks=[pause_at()], **SETTINGS)
    until_finished(attempt, "run")
    assert sum(each.total() for each in counts) > 30  # which calls they strike depends on the threads' turns
    assert_same("run", "unbroken")
    assert saved_steps("run") == saved_steps("unbroken")


def test_readers_outlast_stale_handles(run, save):
    save(3)
    with disk_faults.injected(run.path, 1, 0.15) as faults:
        lines = journal.Journal(run.journal)
        for step in range(40):
            lines.append({"step": step, "time": 0, "metrics": {"loss": step}})
            assert run.read().name == "toy" and run.config()["lr"] == 0.1
            assert [each["step"] for each, _ in journal.read(run.journal)] == list(range(step + 1))
            assert run.checkpoints.latest().step == 3 and not run.writer_lock.is_held()
            assert [each.path for each in find_runs(run.path.parent)] == [run.path]
    lines.close()
    assert faults.counts["read"] > 20 and faults.counts["write"] and faults.counts["scandir"]


def test_the_error_of_one_write_brings_back_the_lines_before_it(run):
    lines = journal.Journal(run.journal)
    lines.append({"step": 1, "time": 0, "metrics": {}})
    run.journal.write_bytes(bytes(lines.size))  # the hole that NFS leaves when it cannot write a page back
    lines._file.close()
    lines._file = open("/dev/full", "wb", buffering=0)  # noqa: SIM115
    lines.append({"step": 2, "time": 0, "metrics": {}})
    lines.append({"step": 3, "time": 0, "metrics": {}})
    lines.close()
    assert [json.loads(line)["step"] for line in run.journal.read_bytes().splitlines()] == [1, 2, 3]


@pytest.mark.parametrize("seed", range(8))
def test_a_commit_outlasts_faults_in_its_syncs_and_renames(run, save, seed, monkeypatch):
    def commit(checkpoint):
        with disk_faults.injected(run.path, seed, 0.15):
            return plain(checkpoint)

    monkeypatch.setattr(disk, "_PAUSES", [0] * 30)
    save(3, weights="old")
    plain = run.checkpoints.commit
    monkeypatch.setattr(run.checkpoints, "commit", commit)
    assert (save(3, weights="new") / "model.safetensors").read_text() == "new"
    assert [each.step for each in run.checkpoints.all()] == [run.checkpoints.latest().step] == [3]


def test_a_fault_that_lasts_is_one_line_and_no_damage(run, save, monkeypatch):
    monkeypatch.setattr(disk, "_PAUSES", [0, 0])
    folder = save(3)
    with disk_faults.injected(folder, 0, 1), pytest.raises(RunError, match=r"manifest\.json cannot be read"):
        run.checkpoints.latest()
    assert run.checkpoints.latest().step == 3


@pytest.mark.parametrize(
    ("number", "cure"),
    [(errno.EDQUOT, "quota raised"), (errno.ENOSPC, "Free some space"), (errno.EROFS, "Mount it")],
)
def test_each_cause_has_its_own_cure_on_every_rank(number, cure, tmp_path):
    error = pickle.loads(pickle.dumps(disk.explained(OSError(number, "text"), tmp_path)))
    assert error.errno == number and os.strerror(number) in str(error) and cure in str(error)


@pytest.mark.parametrize(
    "width", [8, pytest.param(300, marks=pytest.mark.slow)], ids=["journal", "checkpoint"]
)
def test_a_limit_on_file_size_is_named_and_the_run_resumes(width, capsys):
    settings = {"duration": 60, "checkpoint": {"every": 59}}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = 8_000 if width == 8 else 100_000
    limit = Calls(after_step=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1])))
    try:
        with pytest.raises(RunError, match=r"File too large.*ulimit -f") as caught:
            fit("run", net(width=width), hooks=[limit], **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (attempt,) = record("run")["attempts"]
    assert attempt["error"] == str(caught.value) and not attempt["transient"]
    assert "\n" not in attempt["error"] and "Traceback" not in capsys.readouterr().err
    for name in ("run", "unbroken"):
        fit(name, net(width=width), hooks=[Calls(after_step=lambda _: None)], **settings)
    assert_same("run", "unbroken")


def test_a_deleted_run_is_said_to_be_deleted_and_stays_so(capsys):
    delete = Calls(after_step=lambda trainer: trainer.state.step == 2 and shutil.rmtree("run"))
    with pytest.raises(RunError, match="run has been deleted or moved") as caught:
        fit("run", hooks=[delete])
    assert "space" not in str(caught.value) and "intact" not in str(caught.value)
    assert not Path("run").exists() and "Traceback" not in capsys.readouterr().err


def system(*command):
    return subprocess.run(command, env={"PATH": _SEARCH}, capture_output=True, text=True)


@contextmanager
def mounted(folder, *command):
    folder.mkdir()
    if not shutil.which(command[0], path=_SEARCH) or system(*command, folder).returncode:
        pytest.skip(f"{command[0]} is missing, or may not mount here")
    try:
        yield folder
    finally:
        if system("umount", "--lazy", folder).returncode:
            system("fusermount", "-uz", folder).check_returncode()


def start_waiting(project, run):
    """A run that has saved step 5, and waits after step 6 for the file `go`."""
    started = project.start("train", "experiment=tiny", f"run.dir={run}", "+hooks.trouble.at.step6=wait")
    wait_for(lambda: (project / ".run_6_wait").exists() and record(run)["checkpoint_step"] == 5)
    return started


def status_of(project, run):
    (row,) = json.loads(project.onward("status", run, "--json").out)
    return row["status"], row["error"]


@pytest.mark.slow
def test_a_full_disk_is_named_in_the_status_and_the_run_resumes(project):
    with mounted(project / "small", "mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs") as small:
        started = start_waiting(project, small / "run")
        with pytest.raises(OSError, match="No space"):
            (small / "filler").write_bytes(bytes(5 << 20))
        (project / "go").touch()
        said = started.wait(1).text
        assert said.count("Error: ") == 1 and "Traceback" not in said
        status, error = status_of(project, small / "run")
        assert status == "failed" and "No space left on device. Free some space" in error
        (small / "filler").unlink()
        project.onward("resume", small / "run")
        project.train("unbroken")
        assert_same(small / "run", project / "unbroken")


@pytest.mark.slow
def test_a_read_only_disk_is_named_and_its_runs_can_still_be_read(project):
    with mounted(project / "small", "mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs") as small:
        started = start_waiting(project, small / "run")
        started.process.kill()
        started.wait(None)
        (small / "run/run.json").unlink()
        wait_for(lambda: system("mount", "-o", "remount,ro", small).returncode == 0)
        status, error = status_of(project, small / "run")
        assert status == "lost" and "read-only" in error
        (line,) = project.onward("resume", small / "run", code=2).err.splitlines()[1:]
        assert "Read-only file system" in line and "copy the run" in line
        project.onward("export", small / "run", "weights.safetensors")


@pytest.mark.slow
def test_a_run_pauses_resumes_and_prunes_where_open_files_cannot_be_deleted(tmp_path):
    (tmp_path / "served").mkdir()
    with mounted(tmp_path / "mounted", "bindfs", "--no-allow-other", tmp_path / "served") as folder:
        with (folder / "probe").open("w"):
            (folder / "probe").unlink()
            assert os.listdir(folder), "this mount should hide an open file, as NFS does"
        with paused():
            fit(folder / "run", hooks=[pause_at(5)], **SETTINGS)
        fit(folder / "run", hooks=[pause_at(5)], **SETTINGS)
        fit("unbroken", hooks=[pause_at()], **SETTINGS)
        assert not [path for path in (folder / "run").rglob(".*") if path.name.startswith((".fuse", ".rem"))]
        assert saved_steps(folder / "run") == saved_steps("unbroken")
        assert_same(folder / "run", "unbroken")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_ranks_and_the_mirror_outlast_faults(project, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("PATH", _SEARCH)
    words = ["launcher.ranks=2", "mlflow.live=true"]
    project.train("unbroken", *words)
    for seed in range(20):
        faults = disk_faults.environment(project / "run", seed, 0.03, project / "tally")
        result = project.train("run", *words, env=faults, code=None)
        assert "Traceback" not in result.text, result.text
        if result.code == 0:
            break
        assert record(project / "run")["attempts"][-1]["transient"], result.text
    assert len((project / "tally").read_text().splitlines()) > 20
    assert_same(project / "run", project / "unbroken")
    project.onward("sync", "run")
    history = MlflowClient(f"sqlite:///{project / 'mlflow.db'}").get_metric_history
    points = history(Run(project / "run").read().mlflow_run_id, "train/loss")
    assert sorted((p.step, p.value) for p in points) == sorted(curves(project / "run")["train/loss"].items())
