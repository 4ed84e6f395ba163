"""What submitit runs for one local run: it starts the ranks, passes a pause on, and ends them together.

The pausing signals stay blocked in this process, and each rank has a session of its own. So however many
processes a Ctrl-C reaches, a rank hears of it once.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from onward import signals
from onward.run import disk
from onward.run.directory import Run
from onward_launchers import environment, outcomes, rank

_POLL_SECONDS = 0.05


def output_file(run: Run, number: int) -> Path:
    return run.logs / f"rank_{number}.out"


def supervise(run: Run, ranks: int, variables: dict[str, str | None], launcher: int, pause: Path) -> int:
    """Returns rank 0's exit code. `pause` is the file in which the launcher names a signal to pass on."""
    parent = psutil.Process(launcher)
    lifeline, _held = os.pipe()
    while True:
        outcomes.expect_shrinking(run)
        code = _attempt(run, ranks, variables, lifeline, parent, pause)
        if code != 1 or not outcomes.requeue_if_shrunk(run):
            return code
        if number := _pausing_signal(pause):
            return 128 + number


def _attempt(
    run: Run, ranks: int, variables: dict[str, str | None], lifeline: int, parent: psutil.Process, pause: Path
) -> int:
    with environment.reserved_port() as port:
        exported = environment.for_ranks({**os.environ, **variables}, 1, ranks, "127.0.0.1", port)
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for number in range(ranks):
                processes.append(_start(run, number, exported, lifeline))
            return _watch(run, processes, parent, pause)
        finally:
            for process in processes:
                _signal_group(process, signal.SIGKILL)
                process.wait()


def _start(run: Run, number: int, variables: dict[str, str], lifeline: int) -> "subprocess.Popen[bytes]":
    path = output_file(run, number)
    with disk.writing(path, lambda: path.open("ab")) as output, signals.blocked():
        return subprocess.Popen(
            rank.command(f"hold_lifeline({lifeline})", run.frozen_path(), str(run.path)),
            cwd=run.launch_dir(),
            env={**variables, "RANK": str(number), "LOCAL_RANK": str(number)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,
        )


def _watch(
    run: Run, processes: "list[subprocess.Popen[bytes]]", launcher: psutil.Process, pause: Path
) -> int:
    signalled = False
    while _is_alive(launcher):
        codes = [process.poll() for process in processes]
        broken = {n: code for n, code in enumerate(codes) if code and code - 128 not in signals.PAUSING}
        if broken:
            return _fail(run, processes, broken)
        if None not in codes:
            if run.read().status in ("queued", "running") and not run.writer_lock.is_held():
                return _fail(run, processes, {0: processes[0].returncode})
            return processes[0].returncode
        if not signalled and (number := _pausing_signal(pause)):
            signalled = True
            for process in processes:
                process.send_signal(number)
        time.sleep(_POLL_SECONDS)
    return 128 + signal.SIGKILL


def _pausing_signal(pause: Path) -> int:
    if pause.exists():
        return int(pause.read_text())
    # Under nohup a hang-up is meant to be ignored, but while blocked it still shows as pending.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
    return min((n for n in signal.sigpending() - ignored if n in signals.PAUSING), default=0)


def _fail(run: Run, processes: "list[subprocess.Popen[bytes]]", broken: dict[int, int]) -> int:
    number = min(broken, key=broken.__getitem__)  # one that was killed, before those that only lost it
    code = broken[number]
    deadline = time.monotonic() + rank.FAILURE_SECONDS
    if code < 0:
        hint = " The system does that when memory runs out." if -code == signal.SIGKILL else ""
        error = f"Rank {number} was killed by {outcomes.signal_name(-code)}.{hint}"
        # The others cannot save without it.
        for process in processes:
            process.kill()
    else:
        error = f"Rank {number} exited with code {code} after: {outcomes.last_line(output_file(run, number))}"
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for process in processes:
        process.kill()
        process.wait()
    if not run.writer_lock.is_held():  # else the run is another writer's, which is why ours gave up
        outcomes.record_crash(run, error, ranks=len(processes), transient=code < 0)
    # The MLflow mirror outlives a killed rank 0 for long enough to report its end.
    while _signal_group(processes[0], 0) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return 2 if 2 in broken.values() else 1


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(process.pid, number)
        return True
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
