"""A pipeline's directory, laid out by hand."""

import time

from onward.run import creation, status
from onward.run.pipeline import Pipeline, Stage
from onward.run.record import Attempt


def _run(path, score, lr=0.1, **details):
    config = {"lr": lr, "run": {"name": "toy", "dir": str(path)}}
    if score is None:
        return creation.create_run(path, config, status="paused", ticket=None)
    best = {"metric": "val/loss", "mode": "min", "value": score, "step": 10}
    attempt = Attempt("a", "elsewhere", 1, time.time(), time.time(), status="finished")
    return creation.create_run(
        path, config, status="finished", step=10, best=best, attempts=[attempt], **details
    )


def study(path):
    """The stages' order is not the alphabet's. `prepare` has failed, and holds up the last two."""
    path.mkdir(parents=True)
    pipeline = Pipeline(path)
    warm = _run(path / "warm", 3.0)
    sweep = creation.open_sweep(path / "tune", "tune")
    origin = {"id": warm.read().id, "step": 10, "dir": str(warm.path)}
    for number, (lr, score) in enumerate({0.1: 2.0, 0.2: 1.0}.items()):
        _run(path / f"tune/run_{number}", score, lr, sweep=sweep, started_from=origin)
    _run(path / "final", None)
    stages = [
        Stage("warm", "train", [], launched=True),
        Stage("tune", "train", ["-m", "lr=0.1,0.2", "init.path=${stage:warm}"], ["warm"], launched=True),
        Stage("prepare", "run", ["sh", "-c", "a | [b](c)"], launched=True, ticket=status.this_owner()),
        Stage("score", "eval", ["${stage:tune}"], ["tune"], launched=True, ticket=status.this_owner()),
        Stage("final", "train", [], ["tune", "prepare"]),
        Stage("model", "export", ["${stage:final}"], ["final"]),
    ]
    for stage, code, output in ((stages[2], "3", "no such \afile\n"), (stages[3], "0", "val/loss  0.25\n")):
        folder = pipeline.folder(stage)
        folder.logs.mkdir(parents=True)
        (folder.logs / "rank_0.out").write_text(output)
        folder.exit_file.write_text(code)
    with pipeline.editing() as contents:
        contents.name = "study"
        contents.stages = {stage.name: stage for stage in stages}
    return pipeline


def replace_stage(pipeline, name):
    """With one finished run. Returns the old folder."""
    old = (pipeline.path / name).rename(pipeline.path / f"{name}.old_0")
    _run(pipeline.path / name, 5.0)
    return old
