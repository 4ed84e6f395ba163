"""Rows as CSV, and the rows of `onward table` in its other formats. In each, a user's text stays text."""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onward.cli import costs
from onward.cli.tables import aligned
from onward.run import files
from onward.run.bill import UNITS
from onward.terminal import printable

_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
    {
        **{each: f"\\{each}" for each in "#$%&_{}"},
        # Bare, these would be an argument of the last row's `\\`.
        **{each: f"{{{each}}}" for each in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)

Row = Mapping[str, Any]


def write(rows: Sequence[Row], form: str) -> None:
    if form == "json":
        print(files.to_json(rows), end="")
        return
    labels = _labels(rows)
    scores = {name: [row["metrics"][name] for row in rows] for name in rows[0]["metrics"]}
    if form == "csv":
        columns = [
            *labels,
            *(
                (f"{name} {part}", [each[part] for each in own])
                for name, own in scores.items()
                for part in own[0]
            ),
            *((key, [row[key] for row in rows]) for key in ("runs", "unfinished", "note", *UNITS, "bill")),
        ]
        write_csv(
            [costs.cells({title: cells[index] for title, cells in columns}) for index in range(len(rows))]
        )
        return
    escape = {"text": _spelt, "markdown": _markdown, "latex": _latex}[form]
    counts = [
        f"{row['runs']} of {row['runs'] + n}" if (n := row["unfinished"]) else str(row["runs"])
        for row in rows
    ]
    columns = [
        *((escape(key), [escape(_text(value)) for value in values]) for key, values in labels),
        *(
            (escape(name), [_score(**each, latex=form == "latex") for each in own])
            for name, own in scores.items()
        ),
        ("runs", counts),
        *((escape(unit), hours) for unit, hours in costs.columns(rows)),
    ]
    if any(row["note"] for row in rows):
        columns.append(("note", [escape(row["note"] or "") for row in rows]))
    cells = list(zip(*([title, *own] for title, own in columns), strict=True))
    if form == "text":
        lines = aligned(columns)
    elif form == "markdown":
        lines = [f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * len(columns), *cells[1:])]
    else:
        head, *body = (" & ".join(row) + r" \\" for row in cells)
        begin = rf"\begin{{tabular}}{{{'l' * len(columns)}}}"
        lines = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    print("\n".join(lines))


def _labels(rows: Sequence[Row]) -> list[tuple[str, list[Any]]]:
    """The columns that tell the rows apart. A folder is named from where the rows' folders part."""
    columns = []
    stages = [row.get("stage", "") for row in rows]
    folders = [
        row.get("dir") and (os.path.dirname(row["dir"]) if "stage" in row else row["dir"]) for row in rows
    ]
    if len(set(folders)) > 1:
        root = os.path.commonpath([os.path.dirname(each) for each in folders if each])
        columns.append(("dir", [os.path.relpath(each, root) if each else "several" for each in folders]))
    if any(stages):
        columns.append(("stage", stages))
    keys = dict.fromkeys(key for row in rows for key in row["settings"])
    return columns + [(key, [row["settings"].get(key, "") for row in rows]) for key in keys]


def _score(mean: float | None, std: float | None, *, latex: bool) -> str:
    """At least five digits of the mean and two of the deviation, to the same decimal place."""
    if mean is None or not math.isfinite(mean):
        return "-" if mean is None else json.dumps(mean)
    numbers = [mean] if std is None else [mean, std]
    needed = (
        digits - math.floor(math.log10(abs(each)))
        for each, digits in zip(numbers, (4, 1), strict=False)
        if each
    )
    places = max(needed, default=0)
    texts = [f"{each:.{max(places, 0)}f}" if -4 <= places <= 9 else f"{each:.5g}" for each in numbers]
    if not latex:
        return " ± ".join(texts)
    return "$" + re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", r" \pm ".join(texts)) + "$"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spelt(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _spelt(text))


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _spelt(text).translate(_LATEX))


def write_csv(rows: Sequence[Row]) -> None:
    """In a form that a spreadsheet opens safely."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    if rows:
        writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    # Without the mark, Excel reads the file in the system's old encoding.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    sys.stdout.buffer.write(text.getvalue().encode(encoding, "backslashreplace"))


def _cell(value: Any) -> Any:
    if value is None or (type(value) in (int, float) and math.isfinite(value)):
        return value
    text = _text(value)
    return f"'{text}" if text.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
