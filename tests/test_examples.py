"""Each example runs as a user would run it, and learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, curves, record

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_finishes_and_learns(script):
    output = subprocess.check_output([sys.executable, script], text=True)
    runs = [path.parent for path in Path().rglob("run.json")]
    assert {record(run)["status"] for run in runs} == {"finished"}
    if script.stem == "gan":  # its losses do not fall
        assert float(re.search(r"radius of ([\d.]+)", output)[1]) == pytest.approx(2, abs=0.3)
        return
    for run in runs:
        first, *_, last = curves(run)["train/loss"].values()
        assert last < first / 2
