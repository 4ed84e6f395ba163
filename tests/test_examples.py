"""Each example runs as a user would run it, and learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, assert_same, curves, record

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
    if script.stem == "ppo":
        logged = curves(runs[0])
        first, *_, last = logged["env/return"].values()
        assert last > first / 3  # both are negative
        assert logged["env/steps"] == {16 * n: 512 * (n + 1) for n in range(25)}
        return
    for run in runs:
        first, *_, last = curves(run)["train/loss"].values()
        assert last < first / 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ppo_ends_the_same_after_a_pause_within_a_rollout_and_a_kill_between_two():
    source = (ROOT / "examples/ppo.py").read_text().replace("25 * PASSES", "4 * PASSES")
    source = source.replace("**settings", "**settings, checkpoint={'every': 16}, mlflow={'live': False}")
    trouble = "import mine\nhooks = [mine.Trouble({'step5': 'TERM', 'step46': 'KILL'})]\n"
    Path("mine.py").write_text((ROOT / "tests/support/project/mine.py").read_text())
    Path("whole.py").write_text(
        "from mine import Trouble\n" + source.replace("PPO(),", "PPO(), [Trouble()],")
    )
    Path("broken.py").write_text(
        trouble + source.replace("PPO(),", "PPO(), hooks,").replace("runs/ppo", "broken")
    )
    scripts = ["whole.py", *["broken.py"] * 3]
    assert [subprocess.run([sys.executable, each]).returncode for each in scripts] == [0, 143, -9, 0]
    assert_same("broken", "runs/ppo")
