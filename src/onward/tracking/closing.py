"""`python -m onward.tracking.closing SWEEP_OR_RUN WORKING_DIRECTORY`, which `runs.mirror` starts."""

import os
import sys

from onward import terminal
from onward.run.directory import Run
from onward.search.sweep import Sweep
from onward.tracking import figure, mirror, stores
from onward.tracking.syncing import Sync


def close(sweep: Sweep) -> int:
    figure.renew(sweep)
    records = sweep.records()
    # Pruning happens to a run that no mirror follows. Any one run brings the sweep's own up to date.
    pruned = [name for name, record in records.items() if record.status == "pruned"]
    return catch_up([sweep.run(name) for name in pruned or list(records)[-1:]])


def catch_up(runs: list[Run]) -> int:
    sync = Sync(models=False)
    sync.update(run for run in runs if stores.is_live(run) and not mirror.failure_file(run).exists())
    return int(sync.failed)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    named = Run(sys.argv[1])
    code = terminal.exit_code(lambda: catch_up([named]) if named.exists() else close(Sweep(named.path)))
    sys.stderr.flush()
    os._exit(code)  # Python takes most of a second to unload mlflow
