"""The side process that fills a run's MLflow store, as the trainer sees it. Imports no mlflow."""

import logging
import os
import re
import select
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from onward import signals
from onward.errors import InputError
from onward.run import disk, leftovers
from onward.run.directory import Run
from onward.tracking import stores

log = logging.getLogger(__name__)

# Well short of the ten seconds that are promised: a loaded machine is slow to start and end a process.
PATIENCE_SECONDS = 8.0
# A mirror that is killed again and again, perhaps for its memory, must not cost the run a start each time.
RESTARTS = 5
_CLOSING_SECONDS = 120  # and one more for each run
# `-m` searches its working directory first: that is to be this Onward's home, not the user's.
_HOME = Path(__file__).parents[2]


class Mirror:
    """Owns the side process of one attempt. Whatever becomes of it, training goes on."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._log = run.logs / "mirror.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._restarts = 0
        self._disk_fault: OSError | None = None  # that kept it from starting
        self._start()

    def _start(self) -> None:
        self._process = None
        self._disk_fault = None
        try:
            if not stores.is_live(self._run):
                return
            if obstacle := stores.describe_obstacle(self._run):
                stores.warn_of_obstacle(obstacle)
                self._record_failure(obstacle)
            else:
                self._process = self._spawn()
        except (InputError, OSError) as error:
            if isinstance(error, OSError) and is_disk_fault(error):
                self._disk_fault = error
            else:
                self._give_up(str(error))

    def _spawn(self) -> "subprocess.Popen[bytes]":
        self._run.logs.mkdir(exist_ok=True)
        arguments = [str(self._run.path), str(os.getpid()), os.getcwd()]
        hidden = ("PYTHONSAFEPATH", leftovers.MARK)  # it is to outlive a trainer that is killed
        with self._log.open("ab") as errors, signals.blocked():
            self._log_start = errors.tell()
            return subprocess.Popen(
                [sys.executable, "-m", "onward.tracking", *arguments],
                cwd=_HOME,
                env={name: value for name, value in os.environ.items() if name not in hidden},
                stdin=subprocess.PIPE,  # a byte says that the attempt is over
                stdout=subprocess.PIPE,  # a byte for each bit of progress
                stderr=errors,
                bufsize=0,
            )

    def revive(self) -> None:
        """Start a mirror if this one was killed, or could not start. It carries on from what the store has."""
        if self._disk_fault:
            return self._start()
        if self._process is None or (self._process.poll() or 0) >= 0 or self._restarts == RESTARTS:
            return
        with self._process as dead:
            log.warning(f"The MLflow mirror was killed by signal {-dead.returncode}. Starting another.")
        self._restarts += 1
        self._start()

    def finish(self) -> None:
        """Wait while the mirror makes progress. Call it once the attempt's last status is written."""
        self.revive()
        for pause in (0.1, 0.2, 0.4, 0.8):
            if self._disk_fault:
                time.sleep(pause)
                self._start()
        if self._disk_fault:
            self._give_up(str(self._disk_fault))
            self._disk_fault = None
        process = self._process
        self._process = None
        if process is None:
            return
        assert process.stdin and process.stdout
        cause = "The mirror made no progress."
        with process:
            try:
                with suppress(BrokenPipeError):  # it has died, which its exit code tells
                    process.stdin.write(b".")
                if _ends_in_time(process.stdout):
                    cause = "The mirror ended early."
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.5)
            finally:
                process.kill()
        # The exit code says whether the store has everything, whatever the disk does now.
        with suppress(OSError), self._log.open(encoding="utf-8", errors="replace") as file:
            file.seek(self._log_start)
            for level, text in re.findall(r"^\S+ (Warning|Error): (.*)", file.read(), re.MULTILINE):
                if level == "Warning":
                    log.warning(text)
                else:
                    cause = text
        if process.returncode:
            self._give_up(cause)
        else:
            with suppress(OSError):
                failure_file(self._run).unlink(missing_ok=True)

    def _give_up(self, cause: str) -> None:
        _advise("this run", self._run, cause)
        self._record_failure(cause)

    def _record_failure(self, cause: str) -> None:
        with suppress(OSError):  # the cause may be this disk, and the log has just told of it
            failure_file(self._run).parent.mkdir(exist_ok=True)
            failure_file(self._run).write_text(cause, encoding="utf-8", errors="backslashreplace")


def is_disk_fault(error: BaseException | None) -> bool:
    """Whether a network disk's passing fault is behind `error`, which an HTTP client may have wrapped."""
    while error is not None and not (isinstance(error, OSError) and error.errno in disk.PASSING):
        error = error.__context__
    return error is not None


def _ends_in_time(heartbeats: IO[bytes]) -> bool:
    poll = select.poll()
    poll.register(heartbeats, select.POLLIN)
    while poll.poll(PATIENCE_SECONDS * 1000):
        if not heartbeats.read(1 << 16):
            return True
    return False


def close_sweep(path: Path) -> None:
    """Draw a sweep's figure, and tell MLflow what has changed with no attempt to mirror it."""
    _close(path, "this sweep")


def catch_up(run: Run) -> None:
    """Tell MLflow of a status that the run has got since its last attempt."""
    if run.read().mlflow_run_id:
        _close(run.path, "this run")


def _close(path: Path, subject: str) -> None:
    """In a process of its own, which can be ended if the store does not answer."""
    command = [sys.executable, "-m", "onward.tracking.closing", str(path), os.getcwd()]
    seconds = _CLOSING_SECONDS + len(disk.names(path))
    try:
        done = subprocess.run(
            command, cwd=_HOME, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return _advise(subject, Run(path), "The store did not answer.")
    lines = done.stderr.decode(errors="replace").splitlines()
    for line in lines:
        if line.startswith("Warning: "):
            log.warning(line.removeprefix("Warning: "))
    if done.returncode and not signals.pending():
        _advise(subject, Run(path), lines[-1].removeprefix("Error: ") if lines else "")


def advise(runs: list[Run], sweep: Run) -> None:
    """Pass on what the runs of a sweep could say only in their logs."""
    causes = []
    for run in runs:
        with suppress(OSError):  # mostly there is no such file, and advice must not fail a sweep
            causes.append(failure_file(run).read_text("utf-8"))
    if causes := [cause for cause in causes if cause not in stores.warned_obstacles]:
        _advise(f"{len(causes)} of these runs", sweep, causes[0])


def _advise(subject: str, path: Run, cause: str) -> None:
    command = f"onward sync {shlex.quote(str(path))}"
    log.warning(f"MLflow is behind {subject}. Nothing is lost: run `{command}` later. {cause}")


def failure_file(run: Run) -> Path:
    """Holds the cause, from when a mirror gives up until the run's store has caught up."""
    return run.path / ".mlflow" / "behind"


def hint(run: Run) -> str:
    """The command that shows this run in MLflow."""
    return f"onward ui {shlex.quote(str(run))}"
