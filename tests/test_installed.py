"""The wheel, installed apart from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from support import ROOT, record


@pytest.mark.slow
def test_the_wheel_holds_only_our_names_and_trains_a_users_project(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        tops = {name.partition("/")[0] for name in wheel.namelist() if ".dist-info" not in name}
    assert tops == {"onward", "onward_launchers", "hydra_plugins"} and (site / "onward/py.typed").exists()
    script = f"import onward.cli; assert onward.__file__.startswith({str(site)!r}); onward.cli.main()"
    command = [sys.executable, "-I", "-c", f"import sys; sys.path.insert(0, {str(site)!r}); {script}"]
    words = ["train", "model=mine", "data=mine", "task=mine", "duration=3", "mlflow.live=false"]
    subprocess.run([*command, *words], cwd=project.path, env=os.environ, check=True)
    assert record(project / "runs/mine/run_0")["status"] == "finished"
