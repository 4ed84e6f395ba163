"""`onward ui`: sync, then serve MLflow's UI on loopback, and keep syncing while it is open."""

import logging
import math
import signal
import sys
import time
from argparse import Namespace

from onward.cli.sync import runs_below, summarise
from onward.errors import InputError, RunError
from onward.run import journal, status
from onward.run.directory import Run, default_root, find_runs
from onward.signals import PAUSING
from onward.tracking import server, stores
from onward.tracking.syncing import Sync

log = logging.getLogger(__name__)

_SYNC_SECONDS = 3


def run(arguments: Namespace) -> int:
    for number in PAUSING:
        if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    runs = runs_below(arguments.path)
    server.free_port(arguments.port)  # refused before the wait, if it is taken
    sync = Sync(models=False)
    done = sync.update(filter(_is_there_to_stay, runs))
    done = done or sync.update(runs)  # it needs a store to serve
    summarise(done)
    if not done:
        raise RunError("No run is in MLflow, so there is nothing to show.")
    records = {run: (uri, run.read()) for uri, synced in done.items() for run in synced}
    newest = max(records, key=lambda run: records[run][1].created)
    uri = records[newest][0]
    shown = stores.conceal(uri, newest.config())
    if len(done) > 1:
        log.info(f"Showing {shown}, the newest run's store. Name a run to see its store instead.")
    if uri.partition(":")[0].partition("+")[0] not in stores.DATABASES:
        sync.log_models(math.inf)
        page = f"/{sync.page(newest, uri)}" if uri.startswith("http") else ""
        log.info(f"That server has a UI of its own: open {shown.replace('***@', '').rstrip('/')}{page}")
        return int(sync.failed)
    port = server.free_port(arguments.port)
    with server.serving(uri, port) as ui:
        log.info(
            f"The MLflow UI is at http://{server.HOST}:{port}/{sync.page(newest, uri)} (Ctrl-C ends it)."
        )
        log.info('If it turns to its GenAI pages, click "Model training" at the top left. It remembers that.')
        while True:
            sync.log_models(_SYNC_SECONDS)
            time.sleep(_SYNC_SECONDS)
            ui.check()
            sync.update(filter(_is_there_to_stay, find_runs(arguments.path or default_root())))


def _is_there_to_stay(run: Run) -> bool:
    """Until its first update, a launch may yet be refused, and then takes its directory away."""
    try:
        record = run.read()
    except InputError:  # the sync names it
        return True
    except OSError:
        return run.exists()
    if record.step > 0:
        return True
    ticket = record.ticket
    launching = ticket is not None and not (ticket.slurm_job or ticket.backlog) and status.is_alive(ticket)
    return not launching or bool(journal.last(run.journal)["metrics"])
