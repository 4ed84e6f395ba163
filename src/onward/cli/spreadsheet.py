"""Rows as CSV on the standard output, in a form that a spreadsheet opens safely."""

import csv
import io
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write(rows: Sequence[Mapping[str, Any]]) -> None:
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
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if text.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
