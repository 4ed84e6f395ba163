"""Does one update of a run again, and reports what happened in it."""

import json
import logging
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from onward.diagnose import retraining
from onward.errors import InputError, RunError
from onward.run import journal
from onward.run.directory import Run

log = logging.getLogger(__name__)

_MOST_AHEAD = 100  # updates that are made only to reach a logged loss
_Losses = dict[tuple[int, int], tuple[float | None, ...]]  # by the steps between which they were logged
_BATCH = ("loss", "grad_norm", "samples", "losses", "errors", "layers", "non_finite", "non_finite_in")


def replay(run: Run, step: int, terminal: tuple[int, int] | None = None) -> dict[str, Any]:
    """The report that `--json` prints. `terminal` has the descriptors that a debugger reads from and writes to."""
    retraining.check(run)
    made = retraining.last_step(run)
    most = made + (run.read().status in ("failed", "running"))  # it may have died in the next one
    if not 1 <= step <= most:
        raise InputError(f"{run} has no update {step}. Give --step a number from 1 to {most}.")
    logged = _losses(run)
    # A logged loss is the mean of an interval. What is done in a debugger may change the rest of that.
    last = min((end for _, end in logged if step <= end <= step + _MOST_AHEAD and not terminal), default=step)
    with tempfile.TemporaryDirectory(prefix="onward-replay-") as scratch:
        address = f"{scratch}/terminal"
        probe = {"_target_": "onward.diagnose.replay_hook.Inspector", "step": step}
        with _lending(terminal, address) if terminal else nullcontext():
            probe |= {"terminal": address} if terminal else {}
            copy = retraining.retrain(run, Path(scratch, "run"), first=step, last=last, probe=probe)
        record = copy.read()
        error = record.cause() if record.status == "failed" and record.step < step else None
        if error and step <= made:
            raise RunError(f"The replay has failed after step {record.step}, where the run did not: {error}")
        if not (notes := copy.path / "batches.json").exists():
            raise RunError(
                f"The replay ended at step {record.step}, before update {step} had a batch. {record.cause()}"
            )
        batches = json.loads(notes.read_text())
        matches = _compare(logged, _losses(copy), step)
        error = error and error.replace(str(copy), str(run))
    shown = batches[-1] if batches[-1].get("trained") or "dropped_for" not in batches[-1] else batches[0]
    faulty: dict[str, Any] = next((each for each in batches if each.get("non_finite")), {})
    return {
        "step": step,
        **_entry({**shown, **{key: faulty.get(key) for key in ("non_finite", "non_finite_in")}}),
        "trained": shown.get("trained", False),
        "dropped": [
            {"reason": each["dropped_for"], **_entry(each)} for each in batches if "dropped_for" in each
        ],
        "error": error,
        "matches_log": matches,
    }


def _entry(batch: dict[str, Any]) -> dict[str, Any]:
    return {key: batch.get(key) for key in _BATCH}


def _losses(run: Run) -> _Losses:
    """With the gradient's norm, which a task that names its own curves has too."""
    lines = [line for line, _ in journal.read(run.journal) if "train/grad_norm" in line["metrics"]]
    return {
        (before["step"], line["step"]): tuple(map(line["metrics"].get, ("train/loss", "train/grad_norm")))
        for before, line in pairwise([{"step": 0}, *lines])
    }


def _compare(logged: _Losses, replayed: _Losses, step: int) -> bool | None:
    """None if no interval that both have logged covers the update. Intervals by the clock seldom do."""
    shared = sorted(logged.keys() & replayed.keys())
    for at in shared:
        if repr(logged[at]) != repr(replayed[at]):
            log.warning(
                f"The replay is not what the run did: at step {at[1]} its loss and gradient norm are {replayed[at]}, "
                f"and the run logged {logged[at]}. Other data, hardware or libraries would explain that. "
                "So would state that the job does not save, which `onward drill` finds."
            )
            return False
    return any(began < step <= end for began, end in shared) or None


@contextmanager
def _lending(terminal: tuple[int, int], address: str) -> Iterator[None]:
    """A rank has no terminal, so it fetches these descriptors from a socket."""

    def lend() -> None:
        with suppress(OSError), server.accept()[0] as connection:  # no rank came before the socket was closed
            socket.send_fds(connection, [b"."], terminal)

    with socket.create_server(address, family=socket.AF_UNIX) as server:
        threading.Thread(target=lend, daemon=True).start()
        yield
