"""`onward sync`: bring MLflow up to date from run directories."""

import logging
from argparse import Namespace
from pathlib import Path

from onward.errors import InputError
from onward.run.directory import Run, default_root, find_runs
from onward.tracking import stores
from onward.tracking.syncing import Sync

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> int:
    uri = arguments.uri
    if uri is not None:
        stores.check_uri(uri)
        uri = stores.absolute(uri, Path.cwd())
    sync = Sync(uri)
    summarise(sync.update(runs_below(arguments.path)))
    return int(sync.failed)


def runs_below(path: str | None) -> list[Run]:
    folder = default_root() if path is None else path
    if runs := find_runs(folder):
        return runs
    raise InputError(f"There are no runs in {folder}. Name a run, a sweep or a folder of them.")


def summarise(done: dict[str, list[Run]]) -> None:
    for uri, runs in done.items():
        count = "1 run is" if len(runs) == 1 else f"{len(runs):,} runs are"
        log.info(f"{count} up to date in {stores.conceal(uri, runs[0].config())}.")
