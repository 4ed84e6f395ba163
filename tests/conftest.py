import logging
import os
import shutil
from importlib.metadata import version

os.environ.update(OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true")
for name in ("ONWARD_RUNS", "MLFLOW_TRACKING_URI", "RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)

import pytest  # noqa: E402
from packaging.version import Version  # noqa: E402

import support  # noqa: E402
from onward.run.directory import Run  # noqa: E402
from support.commands import Project  # noqa: E402

# As after any command. `caplog` misses a logger that stops propagating in the middle of a test.
logging.getLogger("onward").propagate = False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.path.parent.name != "gpu":
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs CUDA; only those in tests/gpu run without it")
    for mark in item.iter_markers("needs_torch"):
        if Version(version("torch")) < Version(mark.args[0]):
            pytest.skip(f"needs torch {mark.args[0]}")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Run, "typed_in", None)  # which a resume in this process sets


@pytest.fixture
def project(tmp_path, tmp_path_factory):
    """The tiny user project, copied to the test's working directory."""
    shutil.copytree(
        support.PROJECT, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    opened = Project(tmp_path, tmp_path_factory.mktemp("output"))
    yield opened
    opened.close()
