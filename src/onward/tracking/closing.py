"""`python -m onward.tracking.closing SWEEP WORKING_DIRECTORY`, which `runs.mirror.close_sweep` starts."""

import os
import sys
from pathlib import Path

from onward import terminal
from onward.runs import mirror, stores
from onward.runs.sweep import Sweep
from onward.tracking import figure
from onward.tracking.syncing import Sync


def close(sweep: Sweep) -> int:
    figure.renew(sweep)
    records = sweep.records()
    # Pruning happens to a run that no mirror follows. Any one run brings the sweep's own up to date.
    pruned = [name for name, record in records.items() if record.status == "pruned"]
    runs = [sweep.run(name) for name in pruned or list(records)[-1:]]
    sync = Sync(models=False)
    sync.update(run for run in runs if stores.is_live(run) and not mirror.failure_file(run).exists())
    return int(sync.failed)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    code = terminal.exit_code(lambda: close(Sweep(Path(sys.argv[1]))))
    sys.stderr.flush()
    os._exit(code)  # Python takes most of a second to unload mlflow
