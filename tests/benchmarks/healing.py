"""How often a sound job is warned of a spike, and a real divergence with and without rollbacks."""

import os
import subprocess
from pathlib import Path

from players import HERE, ONWARD

from onward.run import events, journal
from onward.run.directory import Run

ROOT = HERE.parents[1]
# The context that is scored doubles twice, and the loss of the new positions is lower.
CURRICULUM = """
from torch.nn.functional import cross_entropy
from onward import Loss

class Task:
    length = 4

    def before_step(self, trainer):
        self.length = 64 >> 2 * (trainer.state.step < 700) + 2 * (trainer.state.step < 1400)

    def __call__(self, model, batch):
        inputs, targets = (each[:, : self.length] for each in batch)
        return Loss.mean(cross_entropy(model(inputs).flatten(0, 1), targets.flatten()), targets.numel())
"""
DIVERGING = [
    "optimizer=sgd",
    "lr=3",
    "clip_norm=null",
    "scheduler=wsd",
    "scheduler.warmup=50%",
    "duration=600",
]


def _train(folder, run, *words, check=True):
    command = [*ONWARD, "train", *words, f"run.dir={run}", "mlflow.live=false"]
    subprocess.run(
        command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=check, capture_output=True
    )
    return Run(run)


def _curve(run, name):
    return {
        entry["step"]: entry["metrics"][name]
        for entry, _ in journal.read(run.journal)
        if name in entry["metrics"]
    }


def false_alarms(scratch, options):
    Path(scratch, "curriculum.py").write_text(CURRICULUM)
    text = f"data.path={options.text.resolve() if options.text else 'null'}"
    jobs = {
        "default": ["duration=2000"],
        "shakespeare": ["experiment=shakespeare", text],
        "shakespeare_fast": ["experiment=shakespeare_fast", text, "duration=2000"],
        "fashion_mnist": ["experiment=fashion_mnist"],
        "gan": ["experiment=gan", "duration=4000"],
        "curriculum": ["duration=2000", "task=curriculum"],
    }
    Path(scratch, "conf/task").mkdir(parents=True)
    Path(scratch, "conf/task/curriculum.yaml").write_text("_target_: curriculum.Task\n")
    print("\nSpikes in sound jobs")
    for name, words in jobs.items():
        folder = ROOT / "docs/examples/gan" if name == "gan" else scratch
        run = _train(folder, Path(scratch, name), *words)
        steps = [each["step"] for each in events.read(run.events)]
        print(
            f"  {name}: {len(steps)} in {run.read().step:,} updates {steps}; {run.read().warning}", flush=True
        )


def divergence(scratch, options):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    print(f"\nThe default GPT with {' '.join(DIVERGING)}")
    for number, words in enumerate(
        ["spikes.action=warn", "spikes.action=rollback spikes.lr_factor=0.1", "lr=0.3"]
    ):
        run = _train(
            scratch, Path(scratch, f"run_{number}"), *DIVERGING, *words.split(), "log.every=2", check=False
        )
        rollbacks = [each["step"] for each in events.read(run.events) if each["kind"] == "rollback"]
        ended = run.read()
        print(
            f"  {words}: {ended.status} at step {ended.step}, val/loss {ended.last}, rollbacks at {rollbacks}"
        )
        axes.plot(*zip(*_curve(run, "train/loss").items(), strict=True), label=words, linewidth=1)
        for step in rollbacks:
            axes.axvline(
                step, color="grey", linestyle=":", label="rollback" if step == rollbacks[0] else None
            )
    axes.set(xlabel="step", ylabel="train/loss", ylim=(2, 8))
    axes.legend()
    figure.savefig(ROOT / "docs/rollback.png", dpi=110)
