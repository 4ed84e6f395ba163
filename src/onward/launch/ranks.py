"""A job's ranks on this machine: they start together, hear of a pause once, and end together."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from onward import signals
from onward.config import resolvers
from onward.launch import outcomes
from onward.launch.forking import Process, start_rank
from onward.launch.metering import metered
from onward.launch.supervisor import Job, Supervisor
from onward.run import disk, oom, status
from onward.run.record import Record

log = logging.getLogger(__name__)

# After one rank fails, the others have this long to record it and leave.
FAILURE_SECONDS = 5
_POLL_SECONDS = 0.05
# Kills the process groups that it has read once its input closes, which that does however the writer dies.
_GUARD = f'trap "" {" ".join(number.name[3:] for number in signals.PAUSING)}; kill -s KILL -- $(cat)'


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port, which the system gives to nobody else during the seconds until rank 0 listens on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere rank 0 could not share it
            holder.close()
        yield port


def for_ranks(variables: Mapping[str, str], nodes: int, ranks: int, host: str, port: int) -> dict[str, str]:
    """`variables`, less submitit's, and with what torchrun would tell every rank."""
    kept = {name: value for name, value in variables.items() if not name.startswith("SUBMITIT_")}
    sizes = {"WORLD_SIZE": str(nodes * ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return {**kept, **sizes, "MASTER_ADDR": host, "MASTER_PORT": str(port)}


def output_file(job: Job, rank: int) -> Path:
    return job.run.logs / f"rank_{rank}.out"


class ThisMachine:
    """The `Host` whose ranks are children of this process, each in a session of its own."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._processes: list[Process] = []
        self.output = output_file(job, 0)
        self.slurm_job = job.slurm_job

    def would_restart(self, record: Record) -> bool:
        if self._job.retries is None or record.status != "failed" or signals.pending():
            return False
        return not (self._job.pack and record.attempts[-1].bad_host)  # a packed job moves to another node

    def restart(self, supervisor: Supervisor) -> Literal["here"]:
        log.info(f"{self._job.run} starts again, from its last checkpoint.")
        return "here"

    def run_ranks(self, command: list[str], supervisor: Supervisor | None) -> int:
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, resolvers.cpu_count() // self._job.ranks))
        self._processes = []
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with guard, reserved_port() as port:
            assert guard.stdin
            shared = for_ranks(
                {**os.environ, "OMP_NUM_THREADS": threads}, 1, self._job.ranks, "127.0.0.1", port
            )
            if self._job.is_as_typed:
                shared = dict(os.environ)
            try:
                for rank in range(self._job.ranks):
                    self._processes.append(self._start(command, rank, shared))
                    os.write(guard.stdin.fileno(), f"-{self._processes[-1].pid} ".encode())
                return metered(self._job, lambda: self._watch(supervisor))
            except (FileNotFoundError, PermissionError) as error:
                if error.filename != command[0]:
                    raise
                log.error(f"{command[0]} cannot be started: {error.strerror}.")
                return 127
            finally:
                for process in self._processes:
                    _signal_group(process, signal.SIGKILL)
                    process.wait()
                _signal_group(guard, signal.SIGKILL)

    def _start(self, command: list[str], rank: int, shared: dict[str, str]) -> Process:
        with ExitStack() as stack:
            output = None
            if self._job.has_log:
                path = output_file(self._job, rank)
                output = stack.enter_context(disk.writing(path, lambda: path.open("ab")))
            if not self._job.program:
                stack.enter_context(signals.blocked())  # until the rank can save
            place = {} if self._job.is_as_typed else {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            return start_rank(command, shared | place, output) or subprocess.Popen(
                command,
                cwd=self._job.workdir,
                env=shared | place,
                stdin=subprocess.DEVNULL,
                stdout=output or (subprocess.DEVNULL if rank else None),
                stderr=output,
                start_new_session=True,
            )

    def _watch(self, supervisor: Supervisor | None) -> int:
        run = self._job.run
        kills = oom.Kills()
        signalled = False
        while self._job.detached or status.is_alive(self._job.pack or self._job.owner):
            codes = [process.poll() for process in self._processes]
            for_memory = kills.any_recent()
            if self._job.program and (any(codes) or None not in codes):
                self._end_all(signal.SIGTERM, time.monotonic() + FAILURE_SECONDS)
                code = next(filter(None, codes), 0)
                if code and for_memory:
                    log.error(oom.describe())
                return code if code >= 0 else 128 - code
            if broken := {
                n: code for n, code in enumerate(codes) if code and code - 128 not in signals.PAUSING
            }:
                return self._fail(broken, supervisor if for_memory else None)
            if None not in codes:
                code = self._processes[0].wait()
                unrecorded = run.read().status in ("queued", "running") and self._is_left_to_us()
                return self._fail({0: code}) if unrecorded else code
            if self._job.program and run.stop_request.exists():  # a run's ranks look for it themselves
                signals.request(signal.SIGTERM)
            if signals.pending() and not signalled:
                signalled = True
                for process in self._processes:
                    process.send_signal(signals.pending())
            time.sleep(_POLL_SECONDS)
        return 128 + signal.SIGKILL

    def _is_left_to_us(self) -> bool:
        """Else the run is another writer's, which is why ours gave up, or a rung has already queued it anew."""
        run = self._job.run
        holds = outcomes.holds_ticket(run.read(), self.slurm_job, self._job.owner)
        return holds and not run.writer_lock.is_held()

    def _end_all(self, number: int, deadline: float) -> None:
        """Send the signal, or none if it is 0, and kill what is left at the deadline."""
        for process in self._processes:
            process.send_signal(number)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()

    def _fail(self, broken: dict[int, int], out_of_memory: Supervisor | None = None) -> int:
        """`out_of_memory` is who to tell, if the kernel has just killed a process for that."""
        rank = min(broken, key=broken.__getitem__)  # one that was killed, before those that only lost it
        code = broken[rank]
        if code < 0:
            hint = " The system may do that when memory runs out." if -code == signal.SIGKILL else ""
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            error = f"Rank {rank} was killed by {name}.{hint}"
        else:
            line = outcomes.last_line(output_file(self._job, rank))
            error = f"Rank {rank} exited with code {code} after: {line}"
        deadline = time.monotonic() + FAILURE_SECONDS
        self._end_all(signal.SIGKILL if code < 0 else 0, deadline)  # the others cannot save without it
        run = self._job.run
        if self._is_left_to_us():
            if out_of_memory and oom.explains(code, run.read()):
                out_of_memory.fail_for_memory(oom.describe())
            outcomes.record_crash(
                run, error, slurm_job=self.slurm_job, ranks=self._job.ranks, transient=code < 0
            )
        # The mirror outlives a killed rank 0 for long enough to report its end.
        while _signal_group(self._processes[0], 0) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return 2 if 2 in broken.values() else 1


def _signal_group(process: Process, number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        os.killpg(process.pid, number)
        return True
    return False
