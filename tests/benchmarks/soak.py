"""`make soak`: signals, kills and disk errors at random moments, against an unbroken run."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)

import support
from onward.run import events, journal
from onward.run.directory import find_runs
from support import disk_faults
from support.commands import Project

PAUSING = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]
HEALING = [
    *[
        "spikes={action:rollback,window:16,rollbacks:10000}",
        "micro_batch_size=auto",
        "hooks.ruin._target_=ending.Ruin",
    ],
    "hooks.cramped={_target_:mishaps.Cramped,room:3,since:150,where:backward}",
]
# Each part is one run: its ranks, its share of the signals, and its own settings.
PARTS = {
    "one": (1, 0.54, []),
    "healing": (1, 0.10, HEALING),
    "ddp": (2, 0.14, []),
    "fsdp": (3, 0.07, ["strategy=fsdp", "memory.blocks=blocks.*"]),
    "elastic": (4, 0.08, ["strategy=elastic"]),  # the most ranks: each start draws another count
    "supervised": (1, 0.03, ["launcher.ranks=2"]),  # one command, which starts a supervisor and two ranks
    "packed": (1, 0.04, []),  # a sweep, on a SLURM of its own
}
JOB = [
    *["train", "experiment=tiny", "duration=100k", "hooks=[ema]", "hooks.end._target_=ending.End"],
    *["model.batch_norm=true", "data={size:96,val:30}", "batch_size=12", "micro_batch_size=2", "workers=1"],
    *["eval.every=11", "log.every=3", "checkpoint.every=7"],
]
# How far the run gets between signals depends on the machine, so its end is chosen after the last one.
ENDING = """
from pathlib import Path

class End:
    def after_step(self, trainer):
        if Path("end").exists() and trainer.state.step == int(Path("end").read_text()):
            trainer.stop("the soak is over")

class Ruin:
    def after_step(self, trainer):
        if trainer.state.step % 53 == 0:
            trainer.model.head.weight.data.mul_(float("nan") if trainer.state.step % 2 else 100)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def family(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


class Soak:
    """Interrupts one run again and again, and counts where the blows fell."""

    mlflow_runs = 2

    def __init__(self, project, part, chance):
        self.project = project
        self.part = part
        self.ranks, _, words = PARTS[part]
        self.words = [*JOB, *words]
        self.chance = chance
        self.run = project / "broken"
        self.tally = Counter()

    def start(self, *more, env=None):
        if self.part == "elastic":
            self.ranks = self.chance.choice([n for n in range(1, PARTS[self.part][0] + 1) if n != self.ranks])
            self.tally[f"starts on {self.ranks} rank(s), the unbroken run's included"] += 1
        if self.ranks == 1:
            return [self.project.start(*self.words, *more, env=env)]
        return self.project.start_ranks(self.ranks, *self.words, *more, env=env)

    def has_begun(self, since):
        attempts = support.record(self.run)["attempts"] if (self.run / "run.json").exists() else []
        return any(each["started"] > since and "starting" in each["seconds"] for each in attempts[-1:])

    def strike(self, pid, number):
        """At the process alone, or at its whole group with the loader workers."""
        with suppress(ProcessLookupError):
            to_group = self.chance.random() < 0.5 and os.getpgid(pid) == pid
            (os.killpg if to_group else os.kill)(pid, number)

    def during_start_up(self, number):
        command = [sys.executable, "-m", "onward", *self.words, "run.dir=broken", "mlflow.live=false"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=self.project.path, start_new_session=True, **quiet) as process:
            time.sleep(self.chance.uniform(0.3, 4))
            self.strike(process.pid, number)
        # A signal may come before Python has read the first line of Onward.
        assert process.returncode in (-number, 128 + number), (number, process.returncode)
        return "in a new process's first 4 s"

    def during_training(self, number):
        live = self.chance.random() < 0.06
        faulty = self.chance.random() < 0.3
        since = time.time()
        seed = self.chance.randrange(10**9)
        env = disk_faults.environment(self.run, seed, 0.02, self.project / "faults") if faulty else None
        started = self.start("run.dir=broken", f"mlflow.live={live}", env=env)
        ended = lambda: any(each.process.exitcode is not None for each in started)  # noqa: E731
        support.wait_for(lambda: self.has_begun(since) or ended(), 600)
        time.sleep(self.chance.uniform(0, 0.5 * self.ranks))
        others = [process for each in started for process in family(each.pid)]
        mirrors = [each for each in others if "-m onward.tracking" in command_of(each)]
        whom, pid = self.choose_victim(started, others)
        self.strike(pid, number)
        for mirror in mirrors:
            self.tally["kills of the mirror too, with the store open"] += self.kill_at_work(mirror)
        results = [each.wait(None, 600) for each in started]
        support.wait_for(lambda: not any(map(is_alive, others)), 60)
        self.tally["attempts with disk errors injected"] += faulty
        self.tally[f"blows to {whom}"] += 1
        return self.judge(results, number, faulty)

    def choose_victim(self, started, others):
        if self.part != "supervised":
            return "a rank", self.chance.choice(started).pid
        ranks = [
            each
            for each in others
            if "onward.job.__main__" in command_of(each) and os.getsid(each.pid) == each.pid
        ]
        if not ranks:  # a disk error has ended it
            return "the launcher", started[0].pid
        victims = {"the launcher": started[0].pid, "the supervisor": ranks[0].ppid()}
        victims["a rank"] = self.chance.choice(ranks).pid
        return self.chance.choice(list(victims.items()))

    def kill_at_work(self, mirror):
        """Soon after it has opened the store. False if it was done before that."""
        with suppress(psutil.NoSuchProcess):
            while not any(file.path.endswith("mlflow.db") for file in mirror.open_files()):
                if not is_alive(mirror):
                    return False
                time.sleep(0.02)
            time.sleep(self.chance.uniform(0, 0.5))
            if is_alive(mirror):
                mirror.kill()
                return True
        return False

    def judge(self, results, number, faulty):
        """Where the signal fell, as far as the run directory shows. The exit codes must fit it."""
        codes = {each.code for each in results}
        text = "\n".join(each.text for each in results)
        record = support.record(self.run)
        if faulty and 1 in codes and any(each["transient"] for each in record["attempts"][-1:]):
            return "after a disk error had ended the attempt"
        if number == signal.SIGKILL:
            assert codes <= {-number, 1}, text
            return "in a save" if list(self.run.glob("checkpoints/.writing_*")) else "elsewhere"
        assert (codes, record["status"]) == ({128 + number}, "paused"), text
        state = json.loads((self.run / "checkpoints/latest/state.rank0.json").read_text())
        return "before or in an evaluation" if "eval" in state["loop"]["agenda"]["owed"] else "elsewhere"

    def interrupt(self, count):
        for index in range(count):
            number = self.chance.choice(PAUSING) if self.chance.random() < 0.5 else signal.SIGKILL
            early = self.part == "one" and self.chance.random() < 0.05
            where = self.during_start_up(number) if early else self.during_training(number)
            self.tally[f"{'kills' if number == signal.SIGKILL else 'signals'} {where}"] += 1
            print(f"{self.part} {index + 1}/{count}: {number.name} {where}", flush=True)

    def compare(self):
        updates = journal.last(self.run / "metrics.jsonl")["step"] + 20
        (self.project / "end").write_text(str(updates))
        for name in ("broken", "unbroken"):
            for each in self.start(f"run.dir={name}", "mlflow.live=true"):
                each.wait(seconds=3600)
        self.assert_same(self.run, self.project / "unbroken")

    def assert_same(self, run, unbroken):
        support.assert_same(run, unbroken)
        assert not [each for each in support.record(run)["warnings"] if "before it was interrupted" in each]
        assert events.read(run / "events.jsonl") == events.read(unbroken / "events.jsonl")
        self.tally.update({f"{kind} events": count for kind, count in support.record(run)["events"].items()})
        ours = self.history(run)
        assert ours == self.history(unbroken)
        curves = {name: sorted(curve.items()) for name, curve in support.curves(run).items()}
        best = []
        for step, loss in curves["val/loss"]:
            if not best or loss < best[-1][1]:
                best.append((step, loss))
        derived = {"loss/train": curves["train/loss"], "loss/val": curves["val/loss"], "best/val/loss": best}
        assert ours == {**curves, **derived}
        faults = self.project / "faults"
        self.tally["disk errors injected"] = len(faults.read_text().splitlines()) if faults.exists() else 0
        self.tally.update(
            {"updates": support.record(run)["step"], "MLflow points": sum(map(len, ours.values()))}
        )

    def history(self, run):
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{self.project / 'mlflow.db'}")
        found = client.get_run(support.record(run)["mlflow_run_id"])
        assert found.info.status == "FINISHED"
        assert len(client.search_runs([found.info.experiment_id])) == self.mlflow_runs
        return {
            name: sorted(
                (point.step, point.value) for point in client.get_metric_history(found.info.run_id, name)
            )
            for name in found.data.metrics
            if not name.startswith(("speed/", "system/"))
        }


class PackedSoak(Soak):
    """Interrupts two packed jobs of two slots each, which five runs share."""

    SEEDS = range(5)
    mlflow_runs = 1 + 2 * len(SEEDS)

    def slurm(self, *command):
        """A job may have ended since it was chosen, so a command may fail."""
        return subprocess.run(command, capture_output=True, text=True).stdout

    def is_over(self):
        time.sleep(0.2)
        return not self.slurm("squeue", "--noheader")

    def rank_at_work(self):
        """That of any run that trains, and its job."""
        attempts = [each for run in find_runs(self.run) for each in run.read().attempts[-1:]]
        begun = [each for each in attempts if each.status == "running" and "starting" in each.seconds]
        with suppress(psutil.NoSuchProcess):
            if begun:
                attempt = self.chance.choice(begun)
                return self.variables(rank := psutil.Process(attempt.pid)) and (rank, attempt.slurm_job)
        return None

    def interrupt(self, count):
        packed = ["launcher=slurm", "launcher.jobs=2", "launcher.gpus=1", "launcher.runs_per_gpu=2"]
        words = [*packed, "launcher.retries=1000", "device=cpu", "mlflow.live=true", "run.dir=broken"]
        self.project.onward(*self.words, "-m", f"seed={','.join(map(str, self.SEEDS))}", *words)
        blows = [self.signal_a_run, self.kill_an_ancestor, self.warn_a_job, self.preempt_a_job]
        blows += [self.kill_a_job, self.lose_a_node, self.stop_a_run]
        for index in range(count):
            if index % len(blows) == 0:
                self.chance.shuffle(blows)
            blow = blows[index % len(blows)]
            support.wait_for(partial(self.deal, blow), 600)
            self.tally[blow.__name__.replace("_", " ")] += 1
            print(f"{self.part} {index + 1}/{count}: {blow.__name__}", flush=True)

    def deal(self, blow):
        """False if no run was there to take it."""
        if self.is_over():  # both jobs were killed
            self.tally["resumes with no job left"] += 1
            self.project.onward("resume", "broken")
        if found := self.rank_at_work():
            time.sleep(self.chance.uniform(0, 3))
            with suppress(psutil.NoSuchProcess):
                blow(*found)
                return True
        return False

    def signal_a_run(self, rank, job):
        rank.send_signal(self.chance.choice([*PAUSING, *[signal.SIGKILL] * len(PAUSING)]))

    def kill_an_ancestor(self, rank, job):
        """A run's supervisor, the queue, or a process that these were forked from."""
        ours = takewhile(self.variables, rank.parents())
        self.chance.choice(list(ours) or [rank]).kill()

    def warn_a_job(self, rank, job):
        self.slurm("scancel", "--signal=USR2", job)

    def preempt_a_job(self, rank, job):
        node = f"--nodelist={rank.environ()['SLURMD_NODENAME']}"
        self.slurm("sbatch", "--partition=high", "--exclusive", node, "--output=/dev/null", "--wrap=true")

    def variables(self, process):
        """Empty unless the process is in a job of this cluster."""
        with suppress(psutil.Error):
            variables = process.environ()
            if "SLURM_JOB_ID" in variables and variables.get("SLURM_CONF") == os.environ["SLURM_CONF"]:
                return variables
        return {}

    def processes_of(self, name, value):
        found = [each for each in psutil.process_iter() if self.variables(each).get(name) == value]
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # so that none hears of another's end
        return found

    def kill_all(self, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def kill_a_job(self, rank, job):
        self.kill_all(self.processes_of("SLURM_JOB_ID", rank.environ()["SLURM_JOB_ID"]))

    def lose_a_node(self, rank, job):
        node = rank.environ()["SLURMD_NODENAME"]
        processes = self.processes_of("SLURMD_NODENAME", node)
        self.slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=soak")
        self.kill_all(processes)
        self.slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")

    def stop_a_run(self, rank, job):
        run = self.chance.choice(find_runs(self.run))
        self.project.onward("stop", run.path)
        self.project.onward("resume", self.run)

    def compare(self):
        self.project.onward("stop", "broken")
        support.wait_for(self.is_over, 600)
        runs = find_runs(self.run)
        assert not [run for run in runs if run.read().failed_for_good()]
        steps = [(journal.last(run.journal) or {"step": 0})["step"] for run in runs]
        (self.project / "end").write_text(str(max(steps) + 20))
        self.project.start("resume", "broken", "launcher.wait=true").wait(seconds=3600)
        support.wait_for(self.is_over, 600)
        alone = [self.start(f"seed={n}", f"run.dir=alone_{n}", "mlflow.live=true")[0] for n in self.SEEDS]
        for process in alone:
            process.wait(seconds=3600)
        for seed, run in zip(self.SEEDS, runs, strict=True):
            self.assert_same(run.path, self.project / f"alone_{seed}")


@contextmanager
def cluster(home):
    script = support.ROOT / "slurm/cluster.sh"
    subprocess.run([script, "up", home], check=True)
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    try:
        yield
    finally:
        subprocess.run([script, "down", home], check=True)


def soak(part, count, seed):
    folder = Path(tempfile.mkdtemp(prefix="onward-soak-"))
    print(f"Working in {folder}, which is kept if the soak fails.")
    shutil.copytree(support.PROJECT, folder / "project")
    (folder / "project/ending.py").write_text(ENDING)
    project = Project(folder / "project", folder)
    try:
        each = (PackedSoak if part == "packed" else Soak)(project, part, random.Random(f"{part} {seed}"))
        with cluster(folder / "slurm") if part == "packed" else nullcontext():
            each.interrupt(count)
            each.compare()
    finally:
        project.close()
    shutil.rmtree(folder)
    print(f"{part}: the same weights, state, journal and MLflow history.")
    for what, times in sorted(each.tally.items()):
        print(f"{times:6} {what}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=1000, help="over all parts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or jobs would inherit nohup's
    for name in arguments.only:
        soak(name, max(1, round(arguments.signals * PARTS[name][1])), arguments.seed)
