"""The commands that fill and show MLflow: `onward sync` and `ui`."""

import logging
import math
import signal
import sys
import time
from argparse import Namespace
from pathlib import Path

from onward.errors import InputError, RunError
from onward.run import journal, status
from onward.run.directory import Run, default_root, find_runs
from onward.signals import PAUSING
from onward.tracking import server, stores
from onward.tracking.syncing import Sync

log = logging.getLogger(__name__)

_SYNC_SECONDS = 3


def sync(arguments: Namespace) -> int:
    uri = arguments.uri
    if uri is not None:
        stores.check_uri(uri)
        uri = stores.absolute(uri, Path.cwd())
    syncing = Sync(uri)
    _summarise(syncing.update(_runs_below(arguments.path)))
    return int(syncing.failed)


def _runs_below(path: str | None) -> list[Run]:
    folder = default_root() if path is None else path
    if runs := find_runs(folder):
        return runs
    raise InputError(f"There are no runs in {folder}. Name a run, a sweep or a folder of them.")


def _summarise(done: dict[str, list[Run]]) -> None:
    for uri, runs in done.items():
        count = "1 run is" if len(runs) == 1 else f"{len(runs):,} runs are"
        log.info(f"{count} up to date in {stores.conceal(uri, runs[0].config())}.")


def ui(arguments: Namespace) -> int:
    """Sync, then serve MLflow's UI on loopback, and keep syncing while it is open."""
    for number in PAUSING:
        if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    runs = _runs_below(arguments.path)
    server.free_port(arguments.port)  # refused before the wait, if it is taken
    syncing = Sync(models=False)
    done = syncing.update(filter(_is_there_to_stay, runs))
    done = done or syncing.update(runs)  # it needs a store to serve
    _summarise(done)
    if not done:
        raise RunError("No run is in MLflow, so there is nothing to show.")
    records = {run: (uri, run.read()) for uri, synced in done.items() for run in synced}
    newest = max(records, key=lambda run: records[run][1].created)
    uri = records[newest][0]
    shown = stores.conceal(uri, newest.config())
    if len(done) > 1:
        log.info(f"Showing {shown}, the newest run's store. Name a run to see its store instead.")
    if uri.partition(":")[0].partition("+")[0] not in stores.DATABASES:
        syncing.log_models(math.inf)
        page = f"/{syncing.page(newest, uri)}" if uri.startswith("http") else ""
        log.info(f"That server has a UI of its own: open {shown.replace('***@', '').rstrip('/')}{page}")
        return int(syncing.failed)
    port = server.free_port(arguments.port)
    with server.serving(uri, port) as served:
        log.info(
            f"The MLflow UI is at http://{server.HOST}:{port}/{syncing.page(newest, uri)} (Ctrl-C ends it)."
        )
        log.info('If it turns to its GenAI pages, click "Model training" at the top left. It remembers that.')
        while True:
            syncing.log_models(_SYNC_SECONDS)
            time.sleep(_SYNC_SECONDS)
            served.check()
            syncing.update(filter(_is_there_to_stay, find_runs(arguments.path or default_root())))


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
