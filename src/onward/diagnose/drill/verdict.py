"""Compares a drill's two runs, and names the likely cause of the first difference."""

import json
from pathlib import Path
from typing import NamedTuple

from onward.run import journal
from onward.run.directory import Run

_CAUSES = {
    "the starting weights": "the model is built with randomness that the seed does not reach. "
    "Draw from the global generators of torch, NumPy or Python.",
    "the batch": "the dataset has a random generator or other state of its own. Draw from the global generators, "
    "which Onward seeds by position; give a stream state_dict and load_state_dict.",
    "the learning rate": "the scheduler keeps state that its state_dict leaves out, or follows the clock.",
    "the state of the task": "the task's state_dict and load_state_dict do not cover all of its state.",
    "the gradients": "the task or the model keeps unsaved state, such as a counter or a generator of its own. "
    "Give the task state_dict and load_state_dict, and keep the model's state in buffers.",
    "the optimizer's state": "the optimizer keeps state that its state_dict leaves out.",
    "the weight": "a hook or the model changes it from unsaved state. Give the hook state_dict and load_state_dict.",
    "the state of": "its state_dict and load_state_dict do not cover all of its state, or it follows the clock.",
    "the metric": "the task or hook that logs it keeps unsaved state, or the validation set has a generator of its "
    "own. If it depends on the clock or the machine, log it under speed/ or system/.",
}


class Difference(NamedTuple):
    """A piece of state in which the two runs differ, and the step at which they do."""

    step: int
    piece: str

    def explain(self, first_interruption: int) -> str:
        cause = next(text for start, text in _CAUSES.items() if self.piece.startswith(start))
        if self.step <= first_interruption:
            cause = (
                "this is before any interruption, so the job differs from one start to the next. Look for an "
                f"unseeded generator, the clock, a set's order or a nondeterministic kernel. Otherwise, {cause}"
            )
        return f"The runs first differ at step {self.step}, in {self.piece}. Likely cause: {cause}"


def _notes(path: Path) -> list[tuple[int, dict[str, str]]]:
    return [(note["step"], note["pieces"]) for note in map(json.loads, path.read_text().splitlines())]


def _curves(run: Run) -> dict[tuple[int, str], str]:
    return {
        (entry["step"], name): repr(value)
        for entry, _ in journal.read(run.journal)
        for name, value in entry["metrics"].items()
        if not name.startswith(("speed/", "system/"))
    }


def first_difference(unbroken: Run, broken: Run) -> Difference | None:
    found = []
    for path in sorted(unbroken.path.glob("probe_*.jsonl")):
        expected = dict(_notes(path))
        for step, pieces in _notes(broken.path / path.name):
            wanted = expected.get(step, {})
            found += [Difference(step, piece) for piece in pieces if pieces[piece] != wanted.get(piece)][:1]
    ours = _curves(unbroken)
    theirs = _curves(broken)
    points = sorted(point for point in ours.keys() | theirs.keys() if ours.get(point) != theirs.get(point))
    found += [Difference(step, f"the metric {name}") for step, name in points]
    return min(found, key=lambda difference: difference.step, default=None)
