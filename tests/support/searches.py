"""The directories of a search with one rung, made without training."""

from onward.run import creation, journal, writer
from onward.run.record import Trial
from onward.search import varying
from onward.search.sweep import Axes, Sweep, SweepSpec


def waiting_sweep(path, count, mode="min", values=lambda number: {"lr": 0.001 * (1 + number)}):
    path.mkdir()
    identity = creation.open_sweep(path, "search")
    sweep = Sweep(path)
    sweep.store(SweepSpec(is_search=True, rungs=["10"], mode=mode))
    table = {f"run_{number}": values(number) for number in range(count)}
    for name, config in table.items():
        trial = Trial(name, [[10, "updates"]])
        creation.create_run(path / name, {**config, "run": {"name": "search"}}, sweep=identity, trial=trial)
    varying.note(sweep, Axes(keys=list(table["run_0"])))
    return sweep


def arrive(run, score):
    held = writer.Writer(run)
    held.begin(None, trained=0, starting=0)
    lines = journal.Journal(run.journal)
    metrics = {"train/loss": score or float("nan"), "val/loss": score or float("nan")}
    lines.append({"step": 10, "time": 0, "metrics": metrics})
    lines.close()
    best = None if score is None else {"metric": "val/loss", "mode": "min", "value": score, "step": 10}
    held.arrive(10, score, {}, best)
    held.release()


def ended_sweep(path, ends, mode="min"):
    """`ends` has a list for each rate, with a score for each seed, or a pair of status and score."""
    path.mkdir()
    identity = creation.open_sweep(path, "grid")
    sweep = Sweep(path)
    sweep.store(SweepSpec(mode=mode))
    table = {}
    for lr, seeds in ends.items():
        for seed, end in enumerate(seeds):
            status, score = end if isinstance(end, tuple) else ("finished", end)
            table[name := f"run_{len(table)}"] = {"lr": lr, "seed": seed}
            run = creation.create_run(path / name, {**table[name], "run": {"name": "grid"}}, sweep=identity)
            with run.editing() as record:
                record.status = status
                record.best = score and {"metric": "val/loss", "mode": mode, "value": score, "step": 10}
    varying.note(sweep, Axes(keys=list(table["run_0"])))
    return sweep
