"""How two runs differ in what they have stored. Nothing is trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.checkpoint.reader import CheckpointReader
from onward.config import secrets, trees
from onward.data.digests import same
from onward.diagnose.update_probe import digests
from onward.errors import abridge
from onward.run import disk, environment, history, journal
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.run.source_files import is_code


def in_config(ours: Run, theirs: Run) -> trees.Diff:
    """In any stretch of their histories, with the earliest values that differ. Where a run lies does not count."""
    histories = [history.read(ours), history.read(theirs)]
    found: trees.Diff = {}
    for step in sorted({each.start[0] for stretches in histories for each in stretches}):
        configs = [
            next((each for each in reversed(stretches) if each.start[0] <= step), stretches[0]).config
            for stretches in histories
        ]
        found = {**trees.diff(*map(secrets.blank_tree, configs)), **found}
    return {key: pair for key, pair in found.items() if trees.section(key) != "run"}


def in_code(ours: Run, theirs: Run) -> list[str]:
    """The frozen files that differed at any step. Where a copy is gone, the folders whose digests differ."""
    records = [ours.read(), theirs.read()]
    ends = [each["until"] for record in records for each in (record.code or {}).get("earlier", [])]
    found = set()
    for step in {*ends, max(record.step for record in records)}:
        one, other = (record.code_of(step) for record in records)
        if one and other:
            folders = [ours.path / one["path"], theirs.path / other["path"]]
            files = [one.get("digests", {}), other.get("digests", {})]
            found.update(_unequal(*(map(_code_files, folders) if all(map(Path.is_dir, folders)) else files)))
    return sorted(name.partition("/")[2] or name for name in found)


def _code_files(folder: Path) -> dict[str, bytes]:
    paths = [path for path in folder.rglob("*") if is_code(path.name) and path.is_file()]
    return {path.relative_to(folder).as_posix(): disk.read_bytes(path) for path in paths}


def _unequal(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def in_data(ours: Run, theirs: Run) -> list[str]:
    """The parts of the fingerprints in their newest checkpoints, as far as both have them."""
    newest = [each for run in (ours, theirs) for each in run.checkpoints.all()[-1:]]
    if len(newest) < 2:
        return []
    one, other = (CheckpointReader(each).fingerprints() for each in newest)
    found = []
    for key in (key for key in one if one[key] != other.get(key, one[key])):
        if key.startswith("samples of "):
            first, second = (trees.flatten(dict(json.loads(each[key]))) for each in (one, other))
            differs = not all(same(first[name], second[name]) for name in first.keys() & second.keys())
        else:  # a dict that is filled from a set has another order in each process
            differs = one.get(f"sorted {key}", "") != other.get(f"sorted {key}") and not key.startswith(
                "sorted "
            )
        found += [key] * differs
    return found


def in_environment(ours: Run, theirs: Run) -> list[str]:
    """Between the first attempts, and between any later one and the other run's last."""
    one = environment.read(ours)
    other = environment.read(theirs)
    if not (one and other):
        return []
    pairs = [
        (one[0], other[0]),
        *((each, other[-1]) for each in one[1:]),
        *((one[-1], each) for each in other[1:]),
    ]
    return list(dict.fromkeys(line for pair in pairs for line in environment.differences(*pair)))


def logged(run: Run) -> dict[tuple[int, str], tuple[int | None, str]]:
    """By step and name: where the interval began that the value is a mean over, if it is one, and the value."""
    points = {}
    began: dict[str, int] = {}
    for (step, name), value in journal.exact_curves(run.journal).items():
        is_mean = name.startswith("train/") and name != "train/grad_norm"
        points[step, name] = (began.get(name, 0) if is_mean else None, value)
        began[name] = step
    return points


def in_curves(ours: Run, theirs: Run, last: int, *, whole: bool) -> dict[int, str]:
    """The first step up to `last` with a value that differs, if any. Both must have logged it for the same updates.

    Unless `whole`, only what an update itself computes counts, and no evaluation or average.
    """
    others = logged(theirs)
    for (step, name), (began, value) in logged(ours).items():
        also_began, other = others.get((step, name), (began, value))
        counts = whole or name in ("train/loss", "train/grad_norm")
        if counts and step <= last and began == also_began and value != other:
            return {step: f"{name} ({value} against {other})"}
    return {}


def in_checkpoints(ours: Run, theirs: Run, last: int, *, whole: bool) -> dict[int, str]:
    """For the steps that both have saved, up to `last` or the first that differs. Empty text where they agree."""
    others = {each.step: each for each in theirs.checkpoints.all()}
    found = {}
    for one in ours.checkpoints.all():
        if one.step <= last and (other := others.get(one.step)):
            found[one.step] = ""
            # The manifests have checksums, so equal files need no reading.
            if all(
                one.files[name] == other.files.get(name)
                for name in (one.files if whole else one.weight_files())
            ):
                continue
            if names := unequal_tensors(_weights(one, whole), _weights(other, whole)):
                return {**found, one.step: f"the saved weights ({abridge(names, 3)})"}
    return found


def _weights(checkpoint: Checkpoint, whole: bool) -> dict[str, str]:
    checkpoint.verify()
    with CheckpointReader(checkpoint) as reader:
        average = digests(reader.average() if whole else {})
        return digests(reader.weights()) | {f"the average of {key}": each for key, each in average.items()}


def unequal_tensors(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Given their digests. Names do not count if the model has only been given others."""
    renamed = ours.keys() != theirs.keys() and sorted(ours.values()) == sorted(theirs.values())
    return [] if renamed else _unequal(ours, theirs)


def in_results(run: Run, copy: Run, last: int, *, whole: bool) -> tuple[int, str] | None:
    """Where a run that was trained again first stored something else than the original, and what."""
    found = in_checkpoints(run, copy, last, whole=whole) | in_curves(run, copy, last, whole=whole)
    return min(((step, what) for step, what in found.items() if what), default=None)


def explain(run: Run, copy: Run, step: int, what: str) -> str:
    lines = [f"Trained again, {run} first differs at step {step:,}, in {what}."]
    lines += [f"The data differs: {abridge(data)}."] if (data := in_data(run, copy)) else []
    then, now = (each.read().started_from for each in (run, copy))
    if then and now and then["id"] != now["id"]:
        lines.append(f"It began from {then['dir']}, which is another run by now.")
    if changes := in_environment(run, copy):
        lines += ["The environment differs:", *(f"  {each}" for each in changes)]
    elif not environment.read(run):
        lines.append(
            "It has no record of its environment. If an earlier Onward trained it, today's stood in."
        )
    elif len(lines) == 1:
        lines.append(
            "The environment is the same. `onward drill` looks for randomness that the seed does not reach."
        )
    return "\n".join(lines)
