"""Finds the first update whose result differs between two runs. What they stored brackets it, and replays name it."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from onward.diagnose import comparing, retraining, update_probe
from onward.errors import InputError, RunError, abridge
from onward.run.directory import Run

_FEW = 50  # updates, which are probed too, rather than risk a second replay
_MOST_NAMED = 1000  # updates. The notes on more, tensor by tensor, could fill a disk

Note = dict[str, Any]


class Parting(NamedTuple):
    """Where two runs part."""

    step: int
    cause: str | None  # batch, gradient, weights, loss or length. None if no replay has shown it
    what: str
    doubt: str | None = None  # why it may be another update


def first_parting(ours: Run, theirs: Run) -> Parting | None:
    """Equal curves prove nothing of the weights, so only a checkpoint or a replay clears an update."""
    shorter, longer = sorted((ours, theirs), key=retraining.last_step)
    if not (end := retraining.last_step(shorter)):
        raise InputError(f"{shorter} has made no update, so there is nothing to compare.")
    saved = comparing.in_checkpoints(ours, theirs, end, whole=False)
    shown = {step: what for step, what in saved.items() if what}
    shown |= comparing.in_curves(ours, theirs, end, whole=False)
    both_logged = comparing.logged(ours).keys() & comparing.logged(theirs).keys()
    cleared = 0
    for last in sorted({*shown, *{end} - saved.keys()}):
        began = max([cleared, *(step for step, name in both_logged if name == "train/loss" and step < last)])
        cleared = max([cleared, *(step for step in saved if step <= began)])
        try:
            first = 1 + (began if began - cleared > _FEW else cleared)
            parting = _replay(ours, theirs, first, last)
            if parting and first > cleared + 1 and parting[:2] == (first, "weights"):  # or earlier, unseen
                parting = _replay(ours, theirs, cleared + 1, first)
            if parting and parting.doubt and last not in shown:
                raise RunError(parting.doubt)
        except (InputError, RunError) as error:
            if last in shown:
                return Parting(last, None, shown[last], str(error))
            raise InputError(
                f"Only a replay can compare the updates after step {cleared:,}. {error}"
            ) from None
        if parting:
            return parting
        if saved.get(last):  # they were changed between the update and the save
            return Parting(last, "weights", saved[last])
        cleared = last
    if retraining.last_step(longer) == end:
        return None
    if shorter.read().status not in ("finished", "pruned"):
        raise InputError(f"The runs are the same up to step {end:,}, where {shorter} stands. Let it finish.")
    return Parting(end + 1, "length", f"that {shorter} has ended before it")


def _replay(ours: Run, theirs: Run, first: int, last: int) -> Parting | None:
    """A replay speaks for its run only as far as it stores what the run did."""
    retraining.check(theirs)  # before the time is spent on ours
    probe = {
        "_target_": f"{update_probe.__name__}.UpdateProbe",
        "first": first,
        "named": last - first < _MOST_NAMED,
    }
    notes = []
    doubts = []
    for run in (ours, theirs):
        with tempfile.TemporaryDirectory(prefix="onward-diff-") as scratch:
            copy = retraining.retrain(run, Path(scratch, "run"), first=first, last=last, probe=probe)
            if (step := retraining.last_step(copy)) < last:
                raise RunError(f"The replay of {run} has ended at step {step:,}. {copy.read().cause()}")
            lines = (copy.path / update_probe.FILE).read_text().splitlines()
            notes.append({note["step"]: note for note in map(json.loads, lines)})
            if drift := comparing.in_results(run, copy, last, whole=False):
                doubts.append((drift[0], comparing.explain(run, copy, *drift)))
    partings = (_compare(notes[0][step], notes[1][step]) for step in range(first, last + 1))
    parting = next(filter(None, partings), None)
    step, doubt = min(doubts, default=(last, None))
    if doubt and not (parting and parting.step <= step):
        raise RunError(doubt)
    return parting and parting._replace(doubt=doubt)


def _compare(ours: Note, theirs: Note) -> Parting | None:
    """Causes come before their effects. A batch that differs to no effect is no difference."""
    step = ours["step"]
    before, gradients, after = (
        abridge(comparing.unequal_tensors(ours[key], theirs[key]), 3)
        for key in ("before", "gradients", "after")
    )
    if not (gradients or after or ours["loss"] != theirs["loss"]):
        return None
    if before:
        return Parting(step, "weights", f"the weights that it starts from ({before})")
    if ours["samples"] != theirs["samples"]:
        return Parting(step, "batch", "the batch, which has other samples")
    if ours["split"] == theirs["split"] and ours["batch"] != theirs["batch"]:
        return Parting(step, "batch", "the batch, whose samples have other values")
    if gradients:
        return Parting(step, "gradient", f"the gradient ({gradients})")
    return Parting(step, "weights", f"the weights ({after})") if after else Parting(step, "loss", "the loss")
