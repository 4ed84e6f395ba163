"""`make bench`: Onward beside a plain loop, a tuned loop, Lightning and Accelerate. Run it on an idle machine."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import chatting
import compiling
import corpora
import generating
import healing
import post_training
import searching
import staging
import sweeping
import torch
import updates
import workloads
from players import HERE, ONWARD, Player, peer, project, table, training

from onward.launch.ranks import reserved_port
from onward.run import journal

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for variable in ("MLFLOW_TRACKING_URI", "ONWARD_RUNS", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(variable, None)


def checkpoint(scratch, options):
    words = training("large", 1, "checkpoint.every=3", "run.dir=run", "mlflow.checkpoints=none")
    player = Player(words, project(scratch))
    player.mirror_seconds()
    before, state = player.megabytes(), [each.to(workloads.DEVICE) for each in workloads.ballast()]
    buffers = [torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in state]
    samples = {"copy into reused buffers": [], "Onward": []}
    player.play(1)
    for step in range(3, 3 * options.rounds + 6, 3):
        saving = player.play(1)
        while not (player.folder / f"run/checkpoints/step_{step:08d}").exists():
            time.sleep(0.05)
        time.sleep(0.5)
        samples["Onward"].append(saving - player.play(2))
        start = time.perf_counter()
        for buffer, each in zip(buffers, state, strict=True):
            buffer.copy_(each)
        samples["copy into reused buffers"].append(time.perf_counter() - start)
    table("Loop blocked by a 400 MB checkpoint", {label: values[1:] for label, values in samples.items()})
    print(f"  The first save, which makes the buffers: {samples['Onward'][0] * 1000:.0f} ms")
    print(f"  Extra memory: {player.megabytes() - before:.0f} MB")
    player.kill()


def start_up(command, folder):
    player = Player(command, folder)
    player.kill()
    return player.start_up


def start(scratch, options):
    folder = project(scratch)
    Player(training("mlp", 32, "run.dir=run"), folder).pause()
    commands = {"plain loop": peer("plain", "mlp"), "Onward, start": training("mlp", 32)}
    commands["Onward, resume"] = [*ONWARD, "resume", "run"]
    if not options.no_peers:
        commands["Lightning with MLflow"] = peer("lightning", "mlp")
    rounds = [
        [start_up(command, folder) for command in commands.values()] for _ in range(min(5, options.rounds))
    ]
    table("Process start to first update", dict(zip(commands, zip(*rounds, strict=True), strict=True)), "s")


def flat(scratch, options):
    players = {
        f"at {n:,} updates": Player(training("mlp", 32, "run.dir=run"), project(scratch))
        for n in (10**4, 10**5)
    }
    for player, count in zip(players.values(), (10**4, 10**5), strict=True):
        player.play(count)
        player.mirror_seconds()
    rounds = [[player.play(200) for player in players.values()] for _ in range(options.rounds)]
    table("Time per update, early and late", dict(zip(players, zip(*rounds, strict=True), strict=True)))
    table("Memory", {label: [player.megabytes()] for label, player in players.items()}, "MB")
    for player in players.values():
        player.pause()
    rounds = [
        [start_up([*ONWARD, "resume", "run"], player.folder) for player in players.values()] for _ in range(3)
    ]
    table("Restart to first update", dict(zip(players, zip(*rounds, strict=True), strict=True)), "s")


def timed(command, folder, **environment):
    start = time.perf_counter()
    subprocess.run(
        command, cwd=folder, env={**os.environ, **environment}, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def many(scratch, options):
    folder = project(scratch)
    timed([*ONWARD, "train", "duration=2", "eval.batches=1", "run.dir=one", "mlflow.live=false"], folder)
    for number in range(1000):
        shutil.copytree(
            folder / "one",
            folder / f"many/run_{number}",
            ignore=shutil.ignore_patterns("code", "checkpoints"),
        )
    table(
        "onward status", {"1,000 runs": [timed([*ONWARD, "status", "many"], folder) for _ in range(5)]}, "s"
    )
    if shutil.which("sbatch") is None:
        print("\nSubmitting is not measured: SLURM is not installed.")
        return
    script, cluster = HERE.parents[1] / "slurm/cluster.sh", Path(scratch, "slurm")
    with reserved_port() as first, reserved_port() as second, reserved_port() as third:
        timed(["bash", script, "up", cluster], folder, PORTS=f"{first} {second} {third}")
    try:
        words = [*ONWARD, "train", "-m", "seed=range(100)", "launcher=slurm", "launcher.sbatch.hold=true"]
        times = [timed(words, folder, SLURM_CONF=str(cluster / "slurm.conf")) for _ in range(3)]
        table("Submitting a sweep of the default job", {"100 runs": times}, "s")
    finally:
        timed(["bash", script, "down", cluster], folder)


def shakespeare(scratch, options):
    if options.text is None:
        print("\nTime to a loss is not measured: name Tiny Shakespeare with --text.")
        return
    print("\nWhole process on Tiny Shakespeare")
    jobs = [("shakespeare", 0), *(("shakespeare_fast", seed) for seed in range(3))]
    base = None
    for name, seed in jobs + [("shakespeare_gpu", 0)] * (workloads.DEVICE == "cuda"):
        words = [f"experiment={name}", f"seed={seed}", f"data.path={options.text.resolve()}"]
        took = whole_process(scratch, f"{name}, seed {seed}", *words, base=base)
        base = base or took


def whole_process(scratch, label, *words, base=None):
    folder = project(scratch)
    took = timed([*ONWARD, "train", *words, "run.dir=run"], folder)
    best = json.loads((folder / "run/run.json").read_text())["best"]
    result = f"{best['metric']} {best['value']:.4f} at update {best['step']}"
    print(f"  {label}: {result}, {took:.1f} s" + (f", ratio {took / base:.2f}" if base else ""), flush=True)
    return took


def peak(scratch, *words):
    """Rank 0's peak memory in megabytes, as the run logs it."""
    folder = project(scratch)
    short = [
        "duration=2",
        "batch_size=4",
        "eval.batches=1",
        "task.sample_tokens=0",
        "mlflow.live=false",
        "device=cpu",
    ]
    timed([*ONWARD, "train", *short, *words, "run.dir=run"], folder)
    return [journal.last(folder / "run/metrics.jsonl")["metrics"]["system/peak_memory_mb"]]


def memory(scratch, options):
    large = ["model={layers:8,width:1024}", "memory.meta_init=true", "strategy=fsdp"]
    peaks = {f"{ranks} rank(s)": peak(scratch, *large, f"launcher.ranks={ranks}") for ranks in (1, 2, 4)}
    table("Peak memory of a rank under FSDP, 101 million parameters", peaks, "MB")
    peaks, text = {}, Path(scratch, "text.txt")
    for megabytes in (1, 10, 100):
        text.write_text("The quick brown fox jumps over the dog.\n" * 25_000 * megabytes)
        peaks[f"{megabytes} MB of text"] = peak(scratch, f"data.path={text}")
    table("Peak memory of the default job", peaks, "MB")


def recipes(scratch, options):
    print("\nWhole process")
    whole_process(scratch, "the default job")
    if Path("/usr/share/datasets/fashion-mnist").is_dir():
        whole_process(scratch, "fashion_mnist", "experiment=fashion_mnist")
    else:
        print("  fashion_mnist is not measured: dataset-fashion-mnist is not installed.")


# Each takes a scratch folder and the command line's options, and prints its own table.
SECTIONS = [
    updates.mlp,
    updates.gpt,
    updates.ddp_mlp,
    updates.ddp_gpt,
    updates.elastic_gpt,
    updates.fsdp_gpt,
    updates.loader,
    updates.counts,
    checkpoint,
    start,
    compiling.compiled_restart,
    flat,
    many,
    shakespeare,
    memory,
    recipes,
    corpora.corpus_rate,
    corpora.corpus_size,
    corpora.corpus_delivery,
    chatting.chat,
    chatting.chat_against_trl,
    chatting.chunked_loss,
    post_training.dpo_against_trl,
    post_training.grpo_against_trl,
    generating.generation,
    sweeping.short_runs,
    sweeping.short_runs_hydra,
    sweeping.packed,
    sweeping.packed_hydra,
    searching.search,
    sweeping.search_hydra,
    searching.rung,
    staging.hand_over,
    healing.false_alarms,
    healing.divergence,
]

if __name__ == "__main__":
    sections = {each.__name__: each for each in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peers", action="store_true", help="leave out Lightning and Accelerate")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--megabytes", type=int, default=100, help="of text, for the corpus sections")
    parser.add_argument("--search-updates", type=int, default=1000, help="in each run of the search section")
    parser.add_argument("--search-trials", type=int, default=27, help="in that section")
    parser.add_argument("--search-seeds", type=int, default=3, help="how often that section is repeated")
    parser.add_argument("--runs", type=int, default=24, help="in a sweep of short runs, more than two")
    chosen = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, which leaves no contender behind
        signal.signal(number, signal.default_int_handler)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__} on {workloads.DEVICE}, {os.cpu_count()} cores")
    for section in chosen.only:
        with tempfile.TemporaryDirectory(prefix="onward-bench-") as directory:
            sections[section](directory, chosen)
