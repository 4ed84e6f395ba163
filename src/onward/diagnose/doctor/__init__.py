"""`onward doctor`, and what one of its checks has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the report. Unless all is well, its text ends with the cure."""

    verdict: Literal["ok", "warning", "FAILED"]
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:8} {self.subject}: {' '.join(self.text.split())}"
