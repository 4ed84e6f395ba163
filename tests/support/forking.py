"""A local launcher that forks its runs, and so spares each the seconds of importing torch.

FORKED_RUNS turns it on, and is the seed of the order in which they run. KILL_AT_WRITE=N kills the launching process
before its Nth write of a file between two rounds. No figure is drawn.
"""

import itertools
import os
import random
import signal
import sys


def install():
    if "FORKED_RUNS" not in os.environ:
        return
    from onward import terminal
    from onward.job import execution
    from onward.launch import outcomes, supervisor
    from onward.launch.ranks import ThisMachine
    from onward.run import files
    from onward.tracking import mirror
    from onward_launchers import local

    chance = random.Random(os.environ["FORKED_RUNS"])
    writes = itertools.count(1)
    write_atomically = files.write_atomically

    def write_or_die(*arguments, **options):
        if next(writes) == int(os.environ.get("KILL_AT_WRITE", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        write_atomically(*arguments, **options)

    class Forking(ThisMachine):
        def run_ranks(self, command, supervisor):
            run = self._job.run
            sys.stdout.flush()
            if not (child := os.fork()):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                sys.path += run.frozen_path()
                os._exit(terminal.exit_code(lambda: execution.execute(run)))
            if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
                outcomes.record_crash(run, "It was killed.", transient=True)
            return code

    class Queue(local.LocalQueue):
        def submit(self, jobs):
            files.write_atomically = write_atomically
            for job in chance.sample(jobs, len(jobs)):
                supervisor.supervise(job, Forking(job))
            files.write_atomically = write_or_die
            return jobs

        def state(self, handle, directory):
            return "ended"

    local.LocalQueue = Queue
    mirror.close_sweep = lambda path: None
