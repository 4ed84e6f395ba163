"""Contenders as processes that take turns, so that a noisy machine slows all of them alike."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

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


def peer(kind, name, every=1):
    return [sys.executable, str(HERE / "contenders.py"), kind, name, str(every)]


class Player:
    """Made when its first update is complete, which took `start_up` seconds."""

    def __init__(self, command, folder):
        (their_orders, orders), (answers, their_answers) = os.pipe(), os.pipe()
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "BENCH_PIPES": f"{their_orders} {their_answers}"}
        self.folder, start = folder, time.perf_counter()
        with (folder / "output.log").open("a") as output:
            self.process = psutil.Popen(
                command,
                cwd=folder,
                env=environment,
                pass_fds=(their_orders, their_answers),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        os.close(their_orders)
        os.close(their_answers)
        self._orders, self._answers = os.fdopen(orders, "w", buffering=1), os.fdopen(answers)
        self._answer()
        self.start_up = time.perf_counter() - start

    def _answer(self):
        line = self._answers.readline()
        assert line, (self.folder / "output.log").read_text()[-3000:]
        return float(line)

    def play(self, updates):
        """Seconds for each of so many updates."""
        print(updates, file=self._orders)
        return self._answer() / updates

    def mirror_seconds(self):
        """The CPU time of its mirror so far, once that has caught up."""
        (mirror,) = [child for child in self.process.children() if "onward.tracking" in child.cmdline()]
        last = -1
        while (now := sum(mirror.cpu_times()[:2])) - last > 0.05:
            last = now
            time.sleep(1.5)
        return now

    def megabytes(self):
        return self.process.memory_info().rss / 1e6

    def pause(self):
        self.process.terminate()
        self._orders.close()
        assert self.process.wait() == 128 + signal.SIGTERM

    def kill(self):
        self.process.suspend()  # so that it starts no mirror after they are listed
        for process in (family := [self.process, *self.process.children(recursive=True)]):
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
