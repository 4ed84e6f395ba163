"""`onward eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from onward.job import checks
from onward.job.trained import Trained, keys_of
from onward.runs import files


def run(arguments: Namespace) -> int:
    with redirect_stdout(sys.stderr):
        trained = Trained.open(arguments.run, arguments.checkpoint, current_code=arguments.code == "current")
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
