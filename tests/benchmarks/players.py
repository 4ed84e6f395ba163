"""Contenders as processes that take turns, so that a noisy machine slows all of them alike."""

import atexit
import os
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import torch

from onward.launch.ranks import for_ranks, reserved_port

HERE = Path(__file__).parent
ONWARD = [sys.executable, "-m", "onward"]


def project(scratch):
    """A new folder that holds the workloads as a user's own model, data and task."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    shutil.copy(HERE / "workloads.py", folder)
    for group, text in {
        "model": "_target_: workloads.model\nname: ${vars.name}",
        "data": "_target_: onward.Data\ntrain:\n  _target_: workloads.dataset\n  name: ${vars.name}",
        "task": "_target_: workloads.loss",
    }.items():
        (folder / "conf" / group).mkdir(parents=True)
        (folder / "conf" / group / "own.yaml").write_text(text)
    return folder


def training(name, batch, *words):
    own = ["model=own", "data=own", "task=own", f"vars.name={name}", f"batch_size={batch}", "precision=fp32"]
    return [*ONWARD, "train", *own, "duration=1e6", *words]


def peer(kind, name, every=1, strategy=None):
    words = [strategy] if strategy else []
    return [sys.executable, str(HERE / "contenders.py"), kind, name, str(every), *words]


def _environment(rank, ranks, port):
    """What torchrun would tell a rank. Several ranks use the CPU, unless there is a GPU for each."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    if ranks == 1:
        return variables
    if torch.cuda.device_count() < ranks:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return {**for_ranks(variables, 1, ranks, "127.0.0.1", port), "RANK": str(rank), "LOCAL_RANK": str(rank)}


class Player:
    """Owns one contender's ranks. Made when its first update is complete, which took `start_up` seconds.

    Between turns each rank waits on a pipe of its own, so none spins in a collective.
    """

    def __init__(self, command, folder, ranks=1):
        self.folder = folder
        self._ranks = []
        self._orders = []
        self._answers = []
        self._suspended = False
        atexit.register(self.kill)
        start = time.perf_counter()
        with reserved_port() if ranks > 1 else nullcontext() as port:
            for rank in range(ranks):
                self._start(command, _environment(rank, ranks, port))
            self._answer()
        self.start_up = time.perf_counter() - start
        self.process = self._ranks[0]

    def _start(self, command, environment):
        their_orders, orders = os.pipe()
        answers, their_answers = os.pipe()
        with (self.folder / "output.log").open("a") as output:
            process = psutil.Popen(
                command,
                cwd=self.folder,
                env={**environment, "BENCH_PIPES": f"{their_orders} {their_answers}"},
                pass_fds=(their_orders, their_answers),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        os.close(their_orders)
        os.close(their_answers)
        self._ranks.append(process)
        self._orders.append(os.fdopen(orders, "w", buffering=1))
        self._answers.append(os.fdopen(answers))

    def _answer(self):
        """Each number of the ranks' answers, at its largest. A rank that dies is seen at once."""
        rows = []
        waiting = list(self._answers)
        while waiting:
            pipe = select.select(waiting, [], [])[0][0]
            waiting.remove(pipe)
            line = pipe.readline()
            assert line, (self.folder / "output.log").read_text()[-3000:]
            rows.append(map(float, line.split()))
        return [max(column) for column in zip(*rows, strict=True)]

    def _ask(self, order):
        with self._awake():
            for pipe in self._orders:
                print(order, file=pipe)
            return self._answer()

    def play(self, updates):
        """Seconds for each of so many updates."""
        (seconds,) = self._ask(updates)
        return seconds / updates

    def count(self, updates):
        """A rank's collectives, and the objects that it pickles for them, in each of so many updates."""
        before = self._ask("count")
        self.play(updates)
        return [(new - old) / updates for old, new in zip(before, self._ask("count"), strict=True)]

    def suspend(self):
        """From now on nothing of it runs between turns: no mirror, no watchdog and no loader worker."""
        self._suspended = True
        self._signal(signal.SIGSTOP)

    @contextmanager
    def _awake(self):
        if self._suspended:
            self._signal(signal.SIGCONT)
        yield
        if self._suspended:
            self._signal(signal.SIGSTOP)

    def _signal(self, number):
        """Send it to the ranks, and then to all that they have started. Returns them all."""
        family = []
        for rank in self._ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
                family += [rank, *rank.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def mirror_seconds(self):
        """The CPU time of its mirror so far, once that has caught up."""
        (mirror,) = [child for child in self.process.children() if "onward.tracking" in child.cmdline()]
        last = -1
        with self._awake():
            while (now := sum(mirror.cpu_times()[:2])) - last > 0.05:
                last = now
                time.sleep(1.5)
        return now

    def megabytes(self):
        return self.process.memory_info().rss / 1e6

    def pause(self):
        self._signal(signal.SIGCONT)
        for rank, orders in zip(self._ranks, self._orders, strict=True):
            rank.terminate()
            orders.close()
        assert all(rank.wait() == 128 + signal.SIGTERM for rank in self._ranks)

    def kill(self):
        family = self._signal(signal.SIGSTOP)  # so that it starts no mirror after they are listed
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=1)


def table(title, samples, unit="ms"):
    """Each row's median and range, and the median of its ratios to the first row, round by round."""
    print(f"\n{title}")
    base, scale = next(iter(samples.values())), 1000 if unit == "ms" else 1
    for name, values in samples.items():
        ratio = statistics.median(value / other for value, other in zip(values, base, strict=True))
        spread = f"{min(values) * scale:.4g} to {max(values) * scale:.4g}"
        print(
            f"  {name:34}{statistics.median(values) * scale:9.4g} {unit:3}{f'({spread})':22}ratio {ratio:.2f}",
            flush=True,
        )
