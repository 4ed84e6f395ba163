"""The commands that fill and show trackers: `onward sync` and `ui`."""

import logging
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from onward.errors import InputError, RunError
from onward.run import journal, status
from onward.run.directory import Run, default_root, find_runs
from onward.search.sweep import Sweep
from onward.signals import PAUSING
from onward.tracking import PACKAGER, destinations
from onward.tracking.mlflow import ui as mlflow_ui
from onward.tracking.mlflow import uris
from onward.tracking.syncing import Sync
from onward.tracking.tracker import conceal

log = logging.getLogger(__name__)

_SYNC_SECONDS = 3


def sync(arguments: Namespace) -> int:
    uri = arguments.uri
    if uri is not None:
        uris.check_uri(uri)
        uri = uris.absolute(uri, Path.cwd())
    name = arguments.to or destinations.DEFAULT
    destination = destinations.named(name, uri=uri, packager=PACKAGER, syncing=True)
    runs = _runs_below(arguments.path)
    with closing(Sync(destination, following=arguments.follow)) as syncing:
        _summarise(_follow(syncing, arguments.path) if arguments.follow else syncing.update(runs))
    return int(syncing.failed)


def _follow(syncing: Sync, given: str | None) -> dict[str, list[Run]]:
    """A run or a sweep to its end. Any other folder may get new runs, so that has none."""
    _exit_on_signals()
    path = Run(given or default_root()).path
    has_end = Run(path).exists() or Sweep(path).exists()
    log.info(f"Following {Run(path)} (Ctrl-C ends it).")
    has_worked = False
    while True:
        runs = find_runs(path, replaced=True)
        is_last = has_end and all(map(_has_ended, runs))
        done = syncing.update(filter(_is_there_to_stay, runs))
        has_worked |= bool(done)
        if is_last or (syncing.failed and not has_worked):  # as for a missing key, which no wait will mend
            return done
        time.sleep(_SYNC_SECONDS)


def _has_ended(run: Run) -> bool:
    try:
        record = run.read()
    except (InputError, OSError):  # the sync names it
        return False
    return record.status in ("finished", "pruned") or record.failed_for_good()


def _exit_on_signals() -> None:
    for number in PAUSING:
        if not (number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _runs_below(path: str | None) -> list[Run]:
    folder = default_root() if path is None else path
    if runs := find_runs(folder, replaced=True):
        return runs
    raise InputError(f"There are no runs in {folder}. Name a run, a sweep or a folder of them.")


def _summarise(done: dict[str, list[Run]]) -> None:
    for uri, runs in done.items():
        count = "1 run is" if len(runs) == 1 else f"{len(runs):,} runs are"
        log.info(f"{count} up to date in {conceal(uri, runs[0].config())}.")


def ui(arguments: Namespace) -> int:
    """Sync, then serve MLflow's UI on loopback, and keep syncing while it is open."""
    _exit_on_signals()
    runs = _runs_below(arguments.path)
    mlflow_ui.free_port(arguments.port)  # refused before the wait, if it is taken
    # Each model takes a while, so the first of these logs none.
    syncing = Sync(destinations.named(destinations.DEFAULT, syncing=True))
    with_models = Sync(destinations.named(destinations.DEFAULT, packager=PACKAGER, syncing=True))
    done = syncing.update(filter(_is_there_to_stay, runs))
    done = done or syncing.update(runs)  # it needs a store to serve
    _summarise(done)
    if not done:
        raise RunError("No run is in MLflow, so there is nothing to show.")
    records = {run: (uri, run.read()) for uri, synced in done.items() for run in synced}
    newest = max(records, key=lambda run: records[run][1].created)
    uri = records[newest][0]
    shown = conceal(uri, newest.config())
    if len(done) > 1:
        log.info(f"Showing {shown}, the newest run's store. Name a run to see its store instead.")
    if uris.scheme(uri) not in uris.DATABASES:
        with_models.update(records)
        page = f"/{mlflow_ui.first_page(newest, uri)}" if uri.startswith("http") else ""
        log.info(f"That server has a UI of its own: open {shown.replace('***@', '').rstrip('/')}{page}")
        return int(syncing.failed or with_models.failed)
    port = mlflow_ui.free_port(arguments.port)
    with mlflow_ui.serving(uri, port) as check_server:
        log.info(
            f"The MLflow UI is at http://{mlflow_ui.HOST}:{port}/{mlflow_ui.first_page(newest, uri)} (Ctrl-C ends it)."
        )
        log.info('If it turns to its GenAI pages, click "Model training" at the top left. It remembers that.')
        waiting: list[Run] = []
        while True:
            waiting = waiting or [run for synced in done.values() for run in synced]
            with_models.update(_for_a_while(waiting))
            time.sleep(_SYNC_SECONDS)
            check_server()
            done = syncing.update(filter(_is_there_to_stay, find_runs(arguments.path or default_root())))


def _for_a_while(runs: list[Run]) -> Iterator[Run]:
    """Takes them from the list, the newest first."""
    deadline = time.monotonic() + _SYNC_SECONDS
    while runs and time.monotonic() < deadline:
        yield runs.pop()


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
    launching = ticket is not None and ticket.handle is None and status.is_alive(ticket)
    return not launching or bool(journal.last(run.journal)["metrics"])
