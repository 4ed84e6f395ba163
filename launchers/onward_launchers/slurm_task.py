"""The first moments of one of srun's tasks, before its rank's command. Imports little, to be there quickly."""

import errno
import json
import os
import signal
import sys
import time
from typing import NoReturn

from onward import signals
from onward.run import oom

# After one rank fails, rank 0 has this long to record it.
_FAILURE_SECONDS = 5


def enter_slurm_task() -> NoReturn:
    """The arguments are the run's directory, if there is a run, and the command. No program means this Python.

    For a run, this process stays behind to report the rank's end to srun, which ends all tasks as soon as one
    exits with an error. That is right when a rank is killed. A pause also has a code that is not 0, though, and
    would cut off rank 0 while it puts the run in order.
    """
    watched = (*signals.PAUSING, signal.SIGCHLD)
    run = sys.argv[1]
    program, *arguments = json.loads(sys.argv[2])
    signal.pthread_sigmask(signal.SIG_BLOCK if run else signal.SIG_UNBLOCK, watched)
    if run or "WORLD_SIZE" in os.environ:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], LOCAL_RANK=os.environ["SLURM_LOCALID"])
    own_python = [sys.executable, *sys.orig_argv[1 : sys.orig_argv.index("-c")]]
    command = [program, *arguments] if program else [*own_python, *arguments]
    if run and _is_missing(os.path.join(run, "run.json")):
        node = os.environ.get("SLURMD_NODENAME")
        print(f"Error: node {node} cannot see {run}. Set run.root to a folder that all nodes share.")
        sys.exit(2)
    kills = oom.Kills(within="/job")  # any other count includes the neighbours'
    # A signal that came before the fork is pending in this process only, and is passed on below.
    if not (run and (child := os.fork())):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        try:
            os.execvp(command[0], command)
        except OSError as error:
            print(f"Error: {command[0]} cannot be started: {error.strerror}.")
            os._exit(127)
    # Not sigtimedwait, which returns garbage if its time has run out while the job was suspended.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, oom.POLL_SECONDS, oom.POLL_SECONDS)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        # The rank gets SLURM's signals itself too, and would take a second SIGINT as an order not to save.
        if (received := signal.sigwait([*watched, signal.SIGALRM])) == signal.SIGALRM:
            kills.any_recent()
        elif received != signal.SIGCHLD:
            os.kill(child, signal.SIGTERM if received == signal.SIGINT else received)
    code = os.waitstatus_to_exitcode(ended[1])
    if code == 0 or code - 128 in signals.PAUSING:
        os._exit(0)
    if kills.any_recent():
        print(f"Error: rank {os.environ['RANK']}: {oom.CAUSE}.")
    if code < 0:
        print(f"Error: rank {os.environ['RANK']} was killed by signal {-code} ({signal.strsignal(-code)}).")
        os._exit(128 - code)
    if os.environ["RANK"] != "0":
        time.sleep(_FAILURE_SECONDS)
    os._exit(code)


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno not in (errno.ESTALE, errno.EIO)  # those may pass, and the job retries them
    return False
