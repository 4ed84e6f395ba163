"""The first moments of a rank's process, before the job takes over. Imports little, to be there quickly."""

import errno
import json
import os
import signal
import sys
import threading
import time

from onward import signals

# What torchrun sets. A launch from inside another job must not pass its own on.
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# After one rank fails, the others have this long to record it and leave.
FAILURE_SECONDS = 5


def python(code: str, frozen: list[str], *arguments: str) -> list[str]:
    """A command that runs `code` with the `frozen` folders on its path, in place of the working directory.

    PYTHONPATH cannot hold a folder with a colon, such as that of a run named after the time of day.
    """
    path = f"[*{json.dumps(frozen, ensure_ascii=False)}, *filter(None, sys.path)]"
    return [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {path}; {code}", *arguments]


def command(preparation: str, frozen: list[str], run_dir: str) -> list[str]:
    """The command of a rank, which first makes the call `preparation` to a function of this module."""
    job = "from onward.job.__main__ import main; main()"
    return python(f"from onward_launchers import rank; rank.{preparation}; {job}", frozen, run_dir)


def hold_lifeline(descriptor: int) -> None:
    """Kill this rank and its children once the pipe closes, which it does however the supervisor dies."""

    def watch() -> None:
        os.read(descriptor, 1)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno not in (errno.ESTALE, errno.EIO)  # those may pass, and the job retries them
    return False


def take_slurm_place() -> str:
    """Returns the rank."""
    os.environ.update(RANK=os.environ["SLURM_PROCID"], LOCAL_RANK=os.environ["SLURM_LOCALID"])
    return os.environ["RANK"]


def enter_slurm_task() -> None:
    """Return in a child, which becomes the rank. This process stays behind to report its end to srun.

    srun ends all tasks as soon as one exits with an error. That is right when a rank is killed. A pause
    also has a code that is not 0, though, and would cut off rank 0 while it puts the run in order.
    """
    watched = (*signals.PAUSING, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    number = take_slurm_place()
    if _is_missing(os.path.join(sys.argv[1], "run.json")):
        node = os.environ.get("SLURMD_NODENAME")
        print(f"Error: node {node} cannot see {sys.argv[1]}. Set run.root to a folder that all nodes share.")
        sys.exit(2)
    # A signal that came before the fork is pending in this process only, and is passed on below.
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        return
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        # The rank gets SLURM's signals itself too, and would take a second SIGINT as an order not to save.
        if (received := signal.sigwait(watched)) != signal.SIGCHLD:
            os.kill(child, signal.SIGTERM if received == signal.SIGINT else received)
    code = os.waitstatus_to_exitcode(ended[1])
    if code < 0:
        print(f"Error: rank {number} was killed by signal {-code} ({signal.strsignal(-code)}).")
        os._exit(128 - code)
    if code == 0 or code - 128 in signals.PAUSING:
        os._exit(0)
    if number != "0":
        time.sleep(FAILURE_SECONDS)
    os._exit(code)
