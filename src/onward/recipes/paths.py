"""From what a user types as a path to the files it means, in an order that is the same on every machine."""

import glob
import logging
import os
import unicodedata
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from pathlib import Path

from onward import InputError
from onward.errors import abridge

log = logging.getLogger(__name__)

# Set by a job, to the paths that its run began with if a CSV was plain text then.
earlier_paths: ContextVar[Sequence[object]] = ContextVar("earlier_paths", default=())


def name_order(path: Path) -> tuple[str, ...]:
    # macOS decomposes accents in file names.
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


def unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without hidden ones and those that archivers and Windows leave."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$"))]
    except OSError as error:
        raise unreadable(error) from None
    system_files = ("__macosx", "thumbs.db", "desktop.ini")
    return sorted((entry for entry in entries if entry.name.lower() not in system_files), key=name_order)


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Every visible file at any depth. Links are followed, except back into a folder above."""
    if (real := folder.resolve()) in above:
        return []
    found = []
    for entry in visible(folder):
        found += files_below(entry, above | {real}) if entry.is_dir() else [entry]
    return found


def expand(key: str, path: object) -> Path:
    if path is None or path == "":
        raise InputError(f"{key} is not set. Add {key}=PATH to say where the data is.")
    if not isinstance(path, str | int | os.PathLike):
        raise InputError(
            f"{key}={path} is not a path. Write one path; quote it if it has brackets or commas."
        )
    return Path(os.path.expanduser(str(path)))


def find_folder(key: str, path: object) -> Path:
    if not os.path.isdir(folder := expand(key, path)):
        raise InputError(
            f"{key}={path} is not a folder. Check the path; a relative one starts at {Path.cwd()}."
        )
    return folder


def find_files(key: str, path: object, suffixes: Collection[str]) -> list[Path]:
    """One file, a folder's files with these suffixes, or a glob's matches."""
    place = expand(key, path)
    if os.path.isfile(place):
        return [place]
    if os.path.isdir(place):
        below = files_below(place)
        kinds = " or ".join(suffixes)
        chosen = [file for file in below if file.suffix.lower() in suffixes]
        others = [file.relative_to(place) for file in sorted(set(below) - set(chosen), key=name_order)]
        if not chosen:
            raise InputError(
                f"{key}={path} has no {kinds} files. Name a file, or a glob such as '{place}/*'."
            )
        if others:
            text = f"Only {kinds} files are read from {place}. Left out: {abridge(others, 3)}."
            log.warning(text, extra={"kept": True})
        return chosen
    if os.path.exists(place):
        raise InputError(
            f"{key}={path} is not a regular file, so a resume could not read it. Save it to one."
        )
    # A folder that exists is meant literally, even with brackets in its name.
    root = next(parent for parent in place.absolute().parents if os.path.isdir(parent))
    pattern = place.absolute().relative_to(root)
    # Windows writes .TXT as readily as .txt.
    if pattern.suffix[1:].isalnum() and glob.has_magic(str(pattern)):
        either = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in pattern.suffix[1:])
        pattern = pattern.with_suffix(f".{either}")
    matches = {root / match for match in glob.glob(str(pattern), root_dir=root, recursive=True)}
    if files := sorted(filter(os.path.isfile, matches), key=name_order):
        return files
    hint = "" if place.is_absolute() else f"; a relative one starts at {Path.cwd()}"
    raise InputError(f"{key}={path} matches no file. Check the path{hint}.")
