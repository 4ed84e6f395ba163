"""`onward replay`, and its report as text."""

import math
from argparse import Namespace
from typing import Any

from onward.diagnose import replay as replaying
from onward.errors import abridge
from onward.run import files
from onward.run.directory import Run
from onward.terminal import printable

_SHOWN = 8  # samples, and layers
_VERDICTS = {
    True: "The replay matches the run's log, bit for bit.",
    False: "The replay differs from the run's log.",
    None: "The run has logged no loss to check this update against.",
}


def replay(arguments: Namespace) -> int:
    terminal = (0, 2 if arguments.json else 1) if arguments.pdb else None
    report = replaying.replay(Run.open(arguments.run), arguments.step, terminal)
    if arguments.json:
        print(files.to_json(report).rstrip())
        return 0
    step = report["step"]
    lines = []
    for dropped in report["dropped"][:3]:
        lines += _describe(dropped, f"Update {step} dropped a batch for {dropped['reason']}")
    if (more := len(report["dropped"]) - 3) > 0:
        lines += [f"It dropped {more} more, which --json has.", ""]
    if report["trained"] or not report["dropped"]:
        own = {**report, "non_finite": None} if report["dropped"] else report
        lines += _describe(own, f"Update {step}")
    lines.append(f"It failed: {report['error']}" if report["error"] else _VERDICTS[report["matches_log"]])
    print("\n".join(map(printable, lines)))
    return 0


def _describe(batch: dict[str, Any], title: str) -> list[str]:
    samples = batch["samples"]
    is_stream = isinstance(samples, str)
    if batch["loss"] is not None:
        title += f": loss {batch['loss']:.6g}, gradient norm {batch['grad_norm']:.6g}"
    lines = [title, f"Samples: {samples if is_stream else abridge(samples, 64)}"]
    if batch["non_finite"]:
        lines.append(f"First not finite: the {batch['non_finite_in']} of {batch['non_finite']}")
    if losses := batch["losses"]:
        names = [f"row {number}" for number in range(len(losses))] if is_stream else samples
        shown = [error or loss for error, loss in zip(batch["errors"], losses, strict=True)]
        lines += _largest("sample", "loss", list(zip(names, shown, strict=True)))
    return [*lines, *_largest("layer", "gradient norm", list((batch["layers"] or {}).items())), ""]


def _largest(kind: str, measure: str, rows: list[tuple[Any, Any]]) -> list[str]:
    """A table of the rows with the largest values. An error or a NaN comes before any."""
    rows = [(str(name), value) for name, value in rows if value is not None]
    rows.sort(key=lambda row: -math.inf if isinstance(row[1], str) or math.isnan(row[1]) else -row[1])
    cells = [(name, value if isinstance(value, str) else f"{value:.6g}") for name, value in rows[:_SHOWN]]
    width = max(len(name) for name, _ in [(kind, ""), *cells])
    lines = [f"  {name:{width}}  {value}" for name, value in [(kind, measure), *cells]]
    return ["", *lines, *[f"  and {len(rows) - _SHOWN} more"] * (len(rows) > _SHOWN)] if rows else []
