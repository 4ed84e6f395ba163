"""What the tests share: a user's project, ways to run commands in it, and ways to read what they leave."""

import json
import time
from pathlib import Path

PROJECT = Path(__file__).parent / "project"
ROOT = Path(__file__).parents[2]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def record(run):
    return json.loads((Path(run) / "run.json").read_text())


def curves(run):
    """name -> step -> value, without what depends on the clock. No name may have two values at a step."""
    found = {}
    for line in (Path(run) / "metrics.jsonl").read_text().splitlines():
        entry = json.loads(line)
        for name, value in entry["metrics"].items():
            if not name.startswith(("speed/", "system/")):
                assert entry["step"] not in found.setdefault(name, {}), (name, entry["step"])
                found[name][entry["step"]] = value
    return found


def weights(run, which="latest"):
    from onward.engine.stored import Stored
    from onward.runs.directory import Run

    return Stored(Run(run).checkpoints.choose(str(which))).weights()


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (Path(run) / "checkpoints").glob("step_*"))


def assert_same(run, other, tolerance=0.0):
    """The same weights and curves: bit for bit, unless a tolerance is given."""
    import pytest
    import torch

    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=tolerance)
    ours, theirs = curves(run), curves(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name] == (pytest.approx(theirs[name], abs=tolerance) if tolerance else theirs[name]), name
