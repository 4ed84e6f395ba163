"""Each example runs as a user would run it, and learns."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, curves, record

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_finishes_and_learns(script):
    subprocess.run([sys.executable, script], check=True)
    runs = [path.parent for path in Path().rglob("run.json")]
    assert runs
    for run in runs:
        assert record(run)["status"] == "finished"
        first, *_, last = curves(run)["train/loss"].values()
        assert last < first / 2
