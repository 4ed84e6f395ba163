"""`onward eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from onward.job import checks
from onward.job.changing import Changer
from onward.runs import disk, files
from onward.runs.directory import Run
from onward.settings import resolvers, trees


def run(arguments: Namespace) -> int:
    source = Run.open(arguments.run)
    with redirect_stdout(sys.stderr):
        checkpoint = source.checkpoints.choose(arguments.checkpoint or "latest")
        trained = disk.read_yaml(checkpoint.path / "config.yaml")
        config = Changer(source, arguments.overrides)(source, trained).config
        checks.settings_of(config)
        from onward.engine.trainer import evaluate_checkpoint
        from onward.job.building import build_trainer

        trainer = build_trainer(resolvers.resolve(config), source)
        metrics = evaluate_checkpoint(trainer, source, checkpoint, trees.diff(trained, config))
    assert metrics is not None  # this command does not catch signals
    if arguments.json:
        print(json.dumps(files.strict({"step": checkpoint.step, **metrics})))
    else:
        print(f"{source} at step {checkpoint.step}")
        print("\n".join(f"  {name}  {value:.6g}" for name, value in metrics.items()))
    return 0
