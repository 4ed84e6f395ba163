"""The tutorial, word for word but for the install and the UI, which other tests cover."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import ROOT, curves, record
from support.manual import save_if_named


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(1200)
def test_the_tutorial_does_what_it_says(cluster, tmp_path):
    variables = {**os.environ, "SLURM_CONF": str(cluster.conf)}
    variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    output = ""
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()):
        if not save_if_named(text) and language != "sh":
            command = [language, "-c", text] if language == "python" else ["bash", "-ec", text]
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, text + done.stdout + done.stderr
            output += done.stdout
    cluster.clear()
    assert min(curves("runs/spirals/run_0")["test/accuracy"].values()) > 0.95
    assert [each["status"] for each in record("runs/bumpy")["attempts"]] == ["paused", "finished"]
    assert "The same bits" in output
    assert curves("runs/bumpy") == curves("runs/calm")
    assert list(json.loads((tmp_path / "arms.jsonl").read_text().splitlines()[-1])) == [
        "index",
        "arm",
        "confidence",
    ]
