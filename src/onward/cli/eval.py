"""`onward eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from onward.launch import checks
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run import files


def run(arguments: Namespace) -> int:
    with redirect_stdout(sys.stderr):
        trained = CheckpointSource.open(
            arguments.run, arguments.checkpoint, current_code=arguments.code == "current"
        )
        config = trained.changed_config(arguments.overrides)
        checks.settings_of(config)
        with trained.results(config, keys_of(arguments.overrides), arguments.split) as results:
            metrics = results.evaluate(arguments.split)
    assert metrics is not None  # this command does not catch signals
    step = trained.checkpoint.step
    if arguments.json:
        print(json.dumps(files.strict({"step": step, **metrics})))
    else:
        print(f"{trained} at step {step}")
        print("\n".join(f"  {name}  {value:.6g}" for name, value in metrics.items()))
    return 0
