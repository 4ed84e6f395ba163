"""Runs the checks in order, prints a line for each, and removes all that they made."""

import logging
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import trees
from onward.config.schema import RunSettings
from onward.diagnose.doctor import Finding, limits, machine
from onward.diagnose.doctor.tiny_launch import Trial
from onward.errors import InputError, RunError
from onward.launch import checks, launcher
from onward.run import creation
from onward.run.directory import default_root
from onward.tracking.tracker import conceal

log = logging.getLogger(__name__)

_COLOURS = {"ok": None, "warning": 33, "FAILED": 31}


def doctor(config: dict[str, Any]) -> int:
    """Returns the exit code."""
    # A second Ctrl-C would otherwise end the process at once, with its job still in the queue.
    signal.signal(signal.SIGINT, lambda number, _: signals.request(number))
    with ExitStack() as cleanup:
        failed = _Doctor(config, cleanup).examine()
    if signals.pending():
        log.info("Interrupted. Nothing is left behind.")
        return 128 + signals.pending()
    log.info(f"To mend: {', '.join(failed)}." if failed else "No check failed.")
    return 1 if failed else 0


class _Doctor:
    """Owns the scratch folder in `run.root`, and the list of what has failed."""

    def __init__(self, config: dict[str, Any], cleanup: ExitStack) -> None:
        self._config = config
        self._cleanup = cleanup
        # A bad store gets its line like any other check.
        self._settings = checks.settings_of(trees.merge(config, {"mlflow": {"uri": "sqlite:///unused.db"}}))
        self._on_slurm = self._settings.launcher.kind == "slurm"
        self._scratch: Path | None = None
        self._site: limits.Site | None = None
        self._failed: list[str] = []

    def examine(self) -> list[str]:
        self._check("versions", machine.versions)
        if not self._on_slurm:  # a login node's devices are not the job's
            self._check("devices", lambda: machine.own_devices(self._settings))
        self._check("run.root", self._root)
        if scratch := self._scratch:
            self._check("locks", lambda: machine.lockable(scratch))
            if not self._on_slurm:
                self._check("shared", lambda: machine.sharing(scratch))
        self._check("tracking", lambda: machine.tracking(self._config))
        self._check("launcher", self._launcher)
        if "launcher" not in self._failed and (self._on_slurm or limits.has_slurm()):
            self._check("slurm", self._limits)
        if self._on_slurm:
            self._check("job", self._trial)
        return self._failed

    def _check(self, subject: str, find: Callable[[], Iterable[Finding]]) -> None:
        if signals.pending():
            return
        try:
            for finding in find():
                self._tell(finding)
        except Exception as error:  # one broken thing must not hide the others
            known = isinstance(error, InputError | RunError)
            text = str(error) if known else f"{type(error).__name__}: {error}"
            if not signals.pending():  # else the signal has ended a helper process
                needed = self._on_slurm or subject != "slurm"
                self._tell(Finding("FAILED" if needed else "warning", subject, text))

    def _tell(self, finding: Finding) -> None:
        log.info(conceal(str(finding), self._config), extra={"colour": _COLOURS[finding.verdict]})
        if finding.verdict == "FAILED":
            self._failed.append(finding.subject)

    def _root(self) -> Iterator[Finding]:
        root = _root_of(self._settings.run)
        with creation.writing(root):
            scratch = self._cleanup.enter_context(_scratch_in(root))
        yield from machine.writable(root, scratch)
        self._scratch = scratch

    def _launcher(self) -> list[Finding]:
        """Has a line only if it fails, or has chosen the ranks."""
        launcher.check([self._settings], sweep=True)  # which leases no GPU
        if self._settings.launcher.ranks != "auto":
            return []
        count = launcher.world_size(self._settings)
        where = (
            f"on {self._settings.launcher.nodes} node(s)" if launcher.is_detached(self._settings) else "here"
        )
        return [Finding("ok", "launcher", f"launcher.ranks=auto starts {count} rank(s) {where}.")]

    def _limits(self) -> Iterator[Finding]:
        self._site = limits.Site(self._settings.launcher)
        yield from self._site.findings()

    def _trial(self) -> Iterator[Finding]:
        if self._scratch is None or self._site is None or self._settings.launcher.dry_run:
            cure = (
                "Leave out launcher.dry_run" if self._scratch and self._site else "Mend what has failed above"
            )
            yield Finding("warning", "job", f"None was submitted. {cure}, and try again.")
        else:
            yield from Trial(self._scratch, self._config, self._settings, self._site.most_minutes).findings()


def _root_of(settings: RunSettings) -> Path:
    if settings.dir is not None:
        return Path(settings.dir).expanduser().absolute().parent
    return (default_root() if settings.root is None else Path(settings.root).expanduser()).absolute()


@contextmanager
def _scratch_in(root: Path) -> Iterator[Path]:
    """A hidden folder, which `onward status` passes over. `root` goes with it, if it was made for it."""
    new = [folder for folder in (root, *root.parents) if not folder.exists()]
    try:
        root.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".doctor-", dir=root))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if scratch.exists():
                log.warning(f"{scratch} could not be deleted. Nothing in it is needed.")
    finally:
        for folder in new:
            with suppress(OSError):  # a run has been started there meanwhile
                folder.rmdir()
