"""The code in the manual's pages."""

import re
from pathlib import Path

from support import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def save_if_named(text, folder="."):
    """A block whose first line is a comment with a file's name is that file."""
    if named := re.match(r"# (\S+\.(?:py|yaml))\n", text):
        path = Path(folder, named[1])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return bool(named)
