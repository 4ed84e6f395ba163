"""What a pruned search costs and finds, beside the same trials run to their ends."""

import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from players import HERE, ONWARD

from onward.run import journal
from onward.search import rungs
from onward.search.sweep import Sweep


def _swept(folder, name, *words):
    """The sweep, its wall-clock seconds and its CPU seconds."""
    drawn = ["lr=tag(log,interval(1e-4,1e-1))"]
    command = [*ONWARD, "train", "-m", *drawn, *words, f"run.name={name}"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Sweep(Path(folder, "runs", name, "sweep_0")), seconds, used


def _updates(sweep):
    return sum(journal.last(sweep.run(name).journal)["step"] for name in sweep.records())


def _finished(sweep):
    """The score and name of each run that finished, best first."""
    records = sweep.records().items()
    return sorted((record.best["value"], name) for name, record in records if record.status == "finished")


def search(scratch, options):
    print(f"\nThe default job for {options.search_updates} updates, {options.search_trials} rates")
    for seed in range(options.search_seeds):
        words = [f"search.seed={seed}", f"duration={options.search_updates}"]
        words.append(f"search.trials={options.search_trials}")
        pruned, seconds, used = _swept(scratch, f"pruned_{seed}", *words, "search.rungs=[11%,33%]")
        whole, whole_seconds, whole_used = _swept(scratch, f"whole_{seed}", *words)
        score, winner = _finished(pruned)[0]
        truth = _finished(whole)
        place = truth.index((score, winner)) + 1  # fails unless the winner has the score of its unpruned twin
        print(
            f"  search.seed={seed}: {_updates(pruned):,} of {_updates(whole):,} updates, "
            f"{seconds:.0f} of {whole_seconds:.0f} s ({seconds / whole_seconds:.2f}, target: 0.45), "
            f"{used:.0f} of {whole_used:.0f} CPU s. "
            f"The winner, lr={pruned.run(winner).config()['lr']}, scores {score:.4f} and is number {place}; "
            f"the best, lr={whole.run(truth[0][1]).config()['lr']}, scores {truth[0][0]:.4f}.",
            flush=True,
        )


def rung(scratch, options):
    sys.path.append(str(HERE.parent))
    from support.searches import arrive, waiting_sweep

    sweep = waiting_sweep(Path(scratch, "sweep_0"), 1000)
    scores = random.Random(0)
    for name in sweep.records():
        arrive(sweep.run(name), scores.uniform(1, 2))
    start = time.perf_counter()
    survivors, _ = rungs.advance(sweep)
    seconds = time.perf_counter() - start
    print(f"\nA rung of 1,000 runs is decided and carried out in {seconds:.2f} s: {len(survivors)} go on.")
