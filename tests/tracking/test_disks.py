"""Run directories that cannot be written, and disks that fail for a while."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from onward.run import creation
from onward.tracking import destinations, mirror

# Run in the test's process and in the mirror's. `fails(path, writing)` gives an errno, or nothing.
FAULTS = """
import builtins, io, os, pathlib

def inject(folder, fails, replace=setattr):
    def wrap(owner, name, writes):
        real = getattr(owner, name)

        def call(path=".", *words, **options):
            if not isinstance(path, int) and os.fsdecode(path).startswith(str(folder)):
                if number := fails(os.fsdecode(path), writes(*words, **options)):
                    raise OSError(number, os.strerror(number), os.fsdecode(path))
            return real(path, *words, **options)

        replace(owner, name, call)

    wrap(os, "open", lambda flags, *words, **options: flags & (os.O_WRONLY | os.O_RDWR))
    for owner in (builtins, pathlib.Path):
        wrap(owner, "open", lambda mode="r", *words, **options: not set(mode) <= set("rbt"))
    for owner, name in ((pathlib.Path, "stat"), (os, "scandir"), (os, "listdir")):
        wrap(owner, name, lambda *words, **options: False)
    for name in ("mkdir", "unlink", "replace", "touch"):
        wrap(pathlib.Path, name, lambda *words, **options: True)
"""

# Each path fails the first two times that it is used, and the journal also in the middle of a reading.
FLAKY = """
import collections, errno
from onward.run import journal

uses = collections.Counter()

def fails(path, writing):
    uses[path] += not writing
    return not writing and {1: errno.ESTALE, 2: errno.EIO}.get(uses[path])

def read(*words, real=journal.read):
    for found in real(*words):
        if number := found[0]["step"] % 700 == 0 and fails(found[0]["step"], False):
            raise OSError(number, os.strerror(number))
        yield found

inject(folder, fails, replace)
replace(journal, "read", read)
"""


def line(last):
    return [(step, float(step)) for step in range(1, last + 1)]


def inject(folder, fails, patch):
    exec(
        FAULTS + "inject(folder, fails, replace)",
        {"folder": folder, "fails": fails, "replace": patch.setattr},
    )


def filled(job):
    for name in ("media/text/step_00000010.txt", "logs/rank_0.log"):
        (job.run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (job.run.path / name).write_text("words")
    return job.save(10)


UPLOADS = [
    "checkpoints/step_00000010/config.yaml",
    "checkpoints/step_00000010/model.safetensors",
    "config.yaml",
    "logs/rank_0.log",
    "media/text/step_00000010.txt",
]


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.EDQUOT], ids=errno.errorcode.get)
def test_a_sweep_that_cannot_be_written_is_synced_once_and_pruned(trainee, project, store, sync, number):
    (project / "runs").mkdir()
    job = trainee(sweep=creation.open_sweep(project / "runs", "toy")).start().train(1, 3).save(3)

    def sync_read_only():
        with pytest.MonkeyPatch.context() as patch:
            inject(project / "runs", lambda path, writing: writing and number, patch)
            return sync(job.run)

    assert sync_read_only()
    filled(job.train(4, 10)).end()
    assert sync_read_only()
    assert store.curve(job.run) == line(10)
    assert store.artifacts(job.run) == UPLOADS
    assert [each.info.status for each in store.runs()] == ["FINISHED"] * 2
    (upload,) = project.glob("mlruns/onward/*/artifacts/logs/rank_0.log")
    upload.write_text("uploaded once")
    assert sync_read_only() and sync(job.run)
    assert upload.read_text() == "uploaded once"
    assert len(store.runs()) == 2


def test_a_sync_that_cannot_write_leaves_a_running_run_to_its_mirror(trainee, store, sync):
    job = trainee().start().train(1, 3)
    with destinations.named("mlflow").lock(job.run, store.uri), pytest.MonkeyPatch.context() as patch:
        inject(job.run.path, lambda path, writing: writing and errno.EACCES, patch)
        assert sync(job.run)
    assert store.runs() == []
    job.end()


@pytest.mark.slow
def test_sync_from_a_read_only_mount(trainee, store):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    job = filled(trainee().start().train(1, 10)).end()
    script = 'mount --bind -o ro runs runs && ! touch runs/probe && "$0" -m onward sync'
    subprocess.run(["unshare", "-rm", "sh", "-c", script, sys.executable], check=True)
    assert store.curve(job.run) == line(10)
    assert store.artifacts(job.run) == UPLOADS


def test_sync_rides_out_passing_faults(trainee, store, sync, said):
    job = filled(trainee().start().train(1, 1500)).end()
    with pytest.MonkeyPatch.context() as patch:
        exec(FAULTS + FLAKY, {"folder": job.run.path, "replace": patch.setattr})
        assert sync(job.run), said
    assert store.curve(job.run) == line(1500)
    assert store.artifacts(job.run) == UPLOADS


def test_sync_reports_a_folder_that_stays_unreadable(trainee, store, sync, said, monkeypatch):
    monkeypatch.setattr("onward.tracking.copier._DISK_PAUSES", [0])
    job = filled(trainee().start()).end()
    with pytest.MonkeyPatch.context() as patch:
        inject(job.run.media, lambda path, writing: errno.EIO, patch)
        assert not sync(job.run)
    assert "Input/output error" in said[-1]


@pytest.mark.slow
def test_the_mirror_rides_out_passing_faults_from_its_start_to_its_end(
    trainee, store, project, said, monkeypatch
):
    job = filled(trainee().start().train(1, 1500))
    (project / "site").mkdir()
    preamble = f"folder, replace = {str(job.run.path)!r}, setattr"
    (project / "site/sitecustomize.py").write_text(preamble + FAULTS + FLAKY)
    monkeypatch.setenv("PYTHONPATH", str(project / "site"), prepend=os.pathsep)
    live = mirror.Mirror(job.run)
    job.end()
    live.finish()
    assert said == []
    assert "Input/output error" in (job.run.logs / "mirror.log").read_text()
    assert store.curve(job.run) == line(1500)
    assert store.artifacts(job.run) == UPLOADS
    assert store.of(job.run).info.status == "FINISHED"


@pytest.mark.slow
def test_faults_while_the_trainer_starts_and_ends_its_mirror_cost_nothing(trainee, store, said):
    job = trainee().start().train(1, 3)
    with pytest.MonkeyPatch.context() as patch:
        inject(job.run.logs, lambda path, writing: errno.ESTALE, patch)
        live = mirror.Mirror(job.run)
    live.revive()
    job.end()
    with pytest.MonkeyPatch.context() as patch:
        inject(job.run.path, lambda path, writing: errno.EIO, patch)
        live.finish()
        mirror.advise([job.run], job.run)
    assert said == []
    assert store.curve(job.run) == line(3)
