"""A user's own launcher, which imports nothing of Onward's but its error."""

import os
import signal
import subprocess

import psutil

from onward import InputError

WAIT = 'while [ -e "$0" ]; do sleep 0.05; done; exec "$@"'


class Background:
    """Leaves each job in the background, where it waits for as long as the file `hold` exists."""

    def __init__(self, hold, partition):
        self.hold, self.partition = hold, partition

    def check(self, settings):
        if self.partition:
            raise InputError(f"This machine has no partition {self.partition}.")

    def submit(self, jobs):
        for job in jobs:
            with open(job.directory / "logs/toy.out", "ab") as log:
                command = ["sh", "-c", WAIT, self.hold, *job.command]
                process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            yield str(process.pid)

    def state(self, handle, directory):
        try:
            process = psutil.Process(int(handle))
            if process.status() == psutil.STATUS_ZOMBIE:
                return "ended"
            return "queued" if process.name() == "sh" else "running"
        except psutil.NoSuchProcess:
            return "ended"

    def cancel(self, handles):
        for handle in handles:
            os.killpg(int(handle), signal.SIGKILL)
