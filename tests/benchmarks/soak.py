"""`make soak`: signals and kills at random moments, against an unbroken run."""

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
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)

import support
from onward.runs import journal
from support.commands import Project

PAUSING = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]
# How far the run gets between signals depends on the machine, so its end is chosen after the last one.
ENDING = """
from pathlib import Path

class End:
    def after_step(self, trainer):
        if Path("end").exists() and trainer.state.step == int(Path("end").read_text()):
            trainer.stop("the soak is over")
"""


def attempts(run):
    return len(support.record(run)["attempts"]) if (run / "run.json").exists() else 0


def strike(pid, number, chance):
    """At the process alone, or at its whole group with the loader workers."""
    with suppress(ProcessLookupError):
        (os.killpg if chance.random() < 0.5 else os.kill)(pid, number)


def mirrors_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if "onward.tracking" in child.cmdline() else []
    return found


def kill_at_work(mirror, chance):
    """Soon after it has opened the store. False if it was done before that."""
    with suppress(psutil.NoSuchProcess):
        while not any(file.path.endswith("mlflow.db") for file in mirror.open_files()):
            if mirror.status() == psutil.STATUS_ZOMBIE:
                return False
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.5))
        if mirror.status() != psutil.STATUS_ZOMBIE:
            mirror.kill()
            return True
    return False


def during_start_up(project, words, number, chance, tally):
    command = [sys.executable, "-m", "onward", *words]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=project.path, start_new_session=True, **quiet) as process:
        time.sleep(chance.uniform(0.3, 4))
        strike(process.pid, number, chance)
    return process.returncode


def during_training(project, words, number, chance, tally):
    run, before = project / "broken", attempts(project / "broken")
    started = project.start(*words)
    support.wait_for(lambda: attempts(run) > before or started.process.exitcode is not None)
    time.sleep(chance.uniform(0, 0.6))
    mirrors = mirrors_of(started.pid) if chance.random() < 0.3 else []
    strike(started.pid, number, chance)
    for mirror in mirrors:
        tally["kills", "of the mirror too, with the store open"] += kill_at_work(mirror, chance)
    result = started.wait(None)
    assert result.code in (-signal.SIGKILL, 128 + number), result.text
    return result.code


def landed(run):
    """Where the last signal fell, as far as the run directory shows."""
    if list(run.glob("checkpoints/.writing_*")):
        return "in a save"
    latest = run / "checkpoints/latest/state.rank0.json"
    if (
        support.record(run)["status"] == "paused"
        and "eval" in json.loads(latest.read_text())["loop"]["agenda"]["owed"]
    ):
        return "before or in an evaluation"
    return "elsewhere in training"


def history(project, run):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{project / 'mlflow.db'}")
    found = client.get_run(support.record(project / run)["mlflow_run_id"])
    assert found.info.status == "FINISHED" and len(client.search_runs([found.info.experiment_id])) == 2
    names = [name for name in found.data.metrics if not name.startswith(("speed/", "system/"))]
    return {
        n: sorted((p.step, p.value) for p in client.get_metric_history(found.info.run_id, n)) for n in names
    }


def soak(project, count, chance):
    (project / "ending.py").write_text(ENDING)
    words = ["train", "experiment=tiny", "duration=10k", "mlflow.live=true", "hooks=[ema]", "workers=1"]
    words += ["hooks.end._target_=ending.End", "model.batch_norm=true", "micro_batch_size=3"]
    words += [
        "data={size:99,val:30}",
        "eval.every=11",
        "log.every=3",
        "checkpoint.every=7",
        "run.dir=broken",
    ]
    tally, run = Counter(), project / "broken"
    for index in range(count):
        number, early = (
            chance.choice(PAUSING) if chance.random() < 0.5 else signal.SIGKILL,
            chance.random() < 0.15,
        )
        code = (during_start_up if early else during_training)(project, words, number, chance, tally)
        assert code == (-number if number == signal.SIGKILL else 128 + number), (number, code)
        tally[
            "kills" if number == signal.SIGKILL else "signals", "in the first 4 s" if early else landed(run)
        ] += 1
        print(f"{index + 1}/{count}: {number.name}", flush=True)
    (project / "end").write_text(str(updates := journal.last(run / "metrics.jsonl")["step"] + 50))
    for name in ("broken", "unbroken"):
        project.start(*words, f"run.dir={name}").wait(seconds=3600)
    support.assert_same(run, project / "unbroken")
    ours = history(project, "broken")
    assert (
        ours == history(project, "unbroken") == {n: sorted(v.items()) for n, v in support.curves(run).items()}
    )
    for (kind, where), times in sorted(tally.items()):
        print(f"{times:4} {kind} {where}")
    print(
        f"The same weights, journal and MLflow history: {updates} updates, {sum(map(len, ours.values()))} points."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or jobs would inherit nohup's
    folder = Path(tempfile.mkdtemp(prefix="onward-soak-"))
    print(f"Working in {folder}, which is kept if the soak fails.")
    shutil.copytree(support.PROJECT, folder / "project")
    opened = Project(folder / "project", folder)
    try:
        soak(opened, arguments.signals, random.Random(arguments.seed))
    finally:
        opened.close()
    shutil.rmtree(folder)
