"""What the tests share: a user's project, ways to run commands in it, and ways to read what they leave."""

import json
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, contextmanager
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


@contextmanager
def reading(run, which="latest"):
    from onward.checkpoint.reader import CheckpointReader
    from onward.run.directory import Run

    with closing(CheckpointReader(Run(run).checkpoints.choose(str(which)))) as reader:
        yield reader


def weights(run, which="latest"):
    with reading(run, which) as reader:
        return dict(reader.weights())


def training_state(run, ranks=1):
    """What a run holds besides its weights: optimizers, schedules, the loss scale, and the ranks' hooks and task."""
    with reading(run) as reader:
        parts = reader.state("components", "parts")
        return {
            "optimizers": {name: part["optimizers"] for name, part in parts.items()},
            "schedules": {name: part["rate"] for name, part in parts.items()},
            "loss_scale": reader.state("loss_scale"),
            "hooks_and_task": [reader.read("holders", rank=rank) for rank in range(ranks)],
            "buffers": [reader.state("model", "buffers", rank) for rank in range(ranks)],
        }


def assert_equal(ours, theirs, tolerance=0.0, path="state"):
    """Nested state of any kind."""
    import numpy as np
    import torch

    if isinstance(ours, Mapping):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_equal(ours[key], theirs[key], tolerance, f"{path}/{key}")
    elif isinstance(ours, list | tuple | deque):
        assert len(ours) == len(theirs), path
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_equal(*pair, tolerance, f"{path}/{index}")
    elif isinstance(ours, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )
    else:
        assert ours == theirs, path


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (Path(run) / "checkpoints").glob("step_*"))


def assert_same(run, other, tolerance=0.0):
    """The same weights, training state and curves: bit for bit, unless a tolerance is given."""
    import pytest
    import torch

    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=tolerance)
    counts = {
        json.loads(Path(each, "checkpoints/latest/manifest.json").read_text())["ranks"]
        for each in (run, other)
    }
    ranks = min(counts) if len(counts) == 1 else 1
    assert_equal(training_state(run, ranks), training_state(other, ranks), tolerance)
    ours, theirs = curves(run), curves(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name] == (pytest.approx(theirs[name], abs=tolerance) if tolerance else theirs[name]), name
