"""`onward doctor` on one machine. Its SLURM part is in tests/launchers/test_doctor_on_slurm.py."""

import re
import socket
from importlib import metadata

import pytest

from onward.config import fields
from onward.config.schema import Settings
from onward.diagnose.doctor import machine
from onward.errors import RunError


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def verdicts(result):
    assert "Traceback" not in result.text
    return {
        name: word for word, name in re.findall(r"^(ok|warning|FAILED) +([\w. ]+):", result.out, re.MULTILINE)
    }


def test_a_sound_machine_passes_and_is_left_as_it_was(project, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    before = set(project.path.rglob("*"))
    result = project.onward("doctor", "run.root=new/runs", env={"TMPDIR": str(temporary)})
    assert verdicts(result) == dict.fromkeys(
        ("versions", "devices", "run.root", "locks", "shared", "tracking"), "ok"
    )
    assert f"torch {metadata.version('torch')}" in result.out
    assert set(project.path.rglob("*")) == before and not list(temporary.glob("onward*"))


def test_each_fault_gets_its_line_and_hides_no_other(project):
    (project / "file").touch()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        words = ("doctor", "run.root=file/runs", "launcher=slurm")
        result = project.onward(*words, env={"MLFLOW_TRACKING_URI": uri}, code=1)
    failed = [name for name, word in verdicts(result).items() if word == "FAILED"]
    assert failed == ["run.root", "tracking", "launcher"]
    for cure in ("Set run.root", "another mlflow.uri", "Launch from a login node"):
        assert cure in result.out
    assert "hunter2" not in result.text


def test_a_mistake_in_the_settings_is_refused_as_by_train(project):
    assert "launcher.nodes" in project.onward("doctor", "launcher.ndoes=2", code=2).err


def test_locks_that_keep_nobody_out_fail(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.fcntl", lambda *arguments: arguments[-1])  # as on a mount that only pretends
    with pytest.raises(RunError, match="does not keep a second process out"):
        list(machine.lockable(tmp_path))


def test_gpus_that_torch_cannot_use_fail(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(RunError, match="fits the driver"):
        list(machine.own_devices(fields.fill(Settings, {})))


def test_a_library_outside_the_declared_range_fails(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: ["torch>=99", "psutil>=1", "x; extra == 'dev'"])
    (finding,) = machine.versions()
    assert finding.verdict == "FAILED" and "pip install 'torch>=99'`" in finding.text


def test_a_store_that_is_no_database_fails(tmp_path):
    (tmp_path / "mlflow.db").write_text("a text file, saved under the wrong name")
    with pytest.raises(RunError, match="not a database"):
        list(machine.tracking(fields.defaults(Settings)))
