"""File operations that leave either the old content or the new, whenever the process dies."""

import hashlib
import json
import math
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.runs import disk

FORMAT_VERSION = 1


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")

    def write() -> None:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)

    try:
        disk.writing(path, write)
    except BaseException:
        with suppress(OSError):  # the first error is the one to tell
            temporary.unlink()
        raise


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk. If this fails, write the content again."""
    descriptor = disk.writing(path, lambda: os.open(path, os.O_RDONLY))
    try:
        os.fsync(descriptor)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """A second name for a file that never changes, or a copy where the file system has no hard links."""

    def once() -> None:
        try:
            os.link(source, target)
        except OSError:
            target.unlink(missing_ok=True)  # NFS may link and lose its answer
            shutil.copy(source, target)
        sync(target)

    disk.writing(target, once)


def keep_private(source: Path, copy: Path, top: Path | None = None) -> None:
    """Close `copy` to whoever cannot read `source`, by its own mode or that of a folder on the way to it.

    The folders above `top` do not count. By default those are the ones that guard the copy too.
    """
    source = source.resolve()
    guarding = (top or copy).resolve().parents
    own = copy.stat()
    mode = own.st_mode
    for path, bit in [(source, 0o4), *((each, 0o1) for each in source.parents if each not in guarding)]:
        found = path.stat()
        if not found.st_mode & bit:
            same_group = found.st_gid == own.st_gid and found.st_mode & bit << 3
            mode &= ~0o007 if same_group else ~0o077
    if mode != own.st_mode:
        copy.chmod(mode)


def sha256(path: Path, start: int = 0, size: int = sys.maxsize) -> str:
    digest = hashlib.sha256()
    done = 0

    def read_on() -> None:
        nonlocal done
        with path.open("rb") as file:
            file.seek(start + done)
            while chunk := file.read(min(size - done, 1 << 22)):
                digest.update(chunk)
                done += len(chunk)

    disk.reading(path, read_on)
    return digest.hexdigest()


def strict(value: Any) -> Any:
    """`value` with each non-finite float spelt as a string, which strict JSON needs and `float()` reads."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(strict(value), indent=1, allow_nan=False) + "\n"


def check_format(content: dict[str, Any], path: Path, newest: int = FORMAT_VERSION) -> None:
    version = content["format_version"]
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this Onward's {newest}. "
            "Upgrade Onward to open it."
        )
