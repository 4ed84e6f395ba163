"""`onward ui`: sync, then serve MLflow's UI on loopback, and keep syncing while it is open."""

import logging
import signal
import sys
import time
from argparse import Namespace

from onward.cli.sync import runs_below, summarise
from onward.errors import RunError
from onward.runs import stores
from onward.runs.directory import default_root, find_runs
from onward.signals import PAUSING
from onward.tracking import server
from onward.tracking.syncing import Sync

log = logging.getLogger(__name__)

_SYNC_SECONDS = 3


def run(arguments: Namespace) -> int:
    for number in PAUSING:
        if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    runs = runs_below(arguments.path)
    server.free_port(arguments.port)  # refused before the wait, if it is taken
    sync = Sync()
    done = sync.update(runs)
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
        page = f"/{sync.page(newest, uri)}" if uri.startswith("http") else ""
        log.info(f"That server has a UI of its own: open {shown.replace('***@', '').rstrip('/')}{page}")
        return int(sync.failed)
    port = server.free_port(arguments.port)
    with server.serving(uri, port) as ui:
        log.info(
            f"The MLflow UI is at http://{server.HOST}:{port}/{sync.page(newest, uri)} (Ctrl-C ends it)."
        )
        while True:
            time.sleep(_SYNC_SECONDS)
            ui.check()
            sync.update(find_runs(arguments.path or default_root()))
