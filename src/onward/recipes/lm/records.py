"""The files of language data, and their records, each with its place for error messages."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward import InputError
from onward.errors import abridge
from onward.recipes.paths import expand, files_below, find_files, name_order
from onward.recipes.text_files import Record, TextFiles, unpacked_name

log = logging.getLogger(__name__)

RECORDS = (".jsonl", ".ndjson", ".parquet", ".arrow")
TRAINING = ("train",)
VALIDATION = ("validation", "val", "valid", "dev", "test")
TESTING = ("test",)


def records(
    key: str, path: object, encoding: str | None = None, files: list[Path] | None = None
) -> Iterator[Record]:
    """Each object or row that the setting `key` names, with its place, as in "Line 3 of a.jsonl".

    A row has None in the columns that it does not use. `files` are those to read, if not all that train.
    """
    reader = TextFiles(key, path, encoding, "", files or find_data(key, path, RECORDS, TRAINING))
    return (record for file in reader.files for record in reader.records_in(file))


def find_data(key: str, path: object, suffixes: Sequence[str], splits: Sequence[str]) -> list[Path]:
    """One file, a glob's matches, a saved dataset's tables, or a folder's files of these kinds, packed or not."""
    if not os.path.isdir(folder := expand(key, path)):
        return find_files(key, path, suffixes)
    below = files_below(folder)
    found = []
    others = set(below)
    # Sorted by depth, a dict of splits comes before the splits that it holds.
    for file in sorted(below, key=lambda file: len(file.parts)):
        if file in others and _describes_dataset(file):
            found += _saved_tables(key, file, splits)
            others = {other for other in others if file.parent not in other.parents}
    # An archive often lies beside what was unpacked from it.
    others -= {file for file in others if file != unpacked_name(file) and unpacked_name(file) in others}
    loose = {file for file in others if _is_data(file, suffixes)}
    if not found and not loose:  # beside other data, these are notes about it
        loose = {file for file in others if file.suffix.lower() == ".json"}
    if not found and not loose:
        raise InputError(
            f"{key}={path} has no {', '.join(suffixes)} files. Name a file, or a glob such as '{folder}/*'."
        )
    if left_out := sorted(others - loose, key=name_order):
        names = (file.relative_to(folder) for file in left_out)
        log.warning("%s=%s has files of other kinds, which are left out: %s.", key, path, abridge(names, 3))
    return found + sorted(loose, key=name_order)


def without(files: list[Path], held_out: Sequence[Path], section: str) -> list[Path]:
    """Validation files often lie in the folder that is trained on."""
    real = {os.path.realpath(file) for file in held_out}
    kept = [file for file in files if os.path.realpath(file) not in real]
    if not kept:
        log.warning(
            f"{section}.val_path or test_path names every file of its path, so it scores what it trains on."
        )
    elif len(kept) < len(files):
        log.info(f"{section}.path includes files of its val_path or test_path. They are not trained on.")
    if others := _of_other_splits(kept or files):
        log.warning(
            f"{section}.path trains on files that are named for validation or testing: {abridge(others, 3)}. "
            f"To keep them out, set it to a glob of the training files, or name them in {section}.val_path."
        )
    return kept or files


def _of_other_splits(files: list[Path]) -> list[str]:
    """As a download from the Hub has them, beside files that are named for training."""
    root = os.path.commonpath([file.parent for file in files])
    names = [str(file.relative_to(root)) for file in files]
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in names}
    others = [name for name in names if words[name].isdisjoint(TRAINING)]
    return [name for name in others if words[name] & {*VALIDATION}] if len(others) < len(names) else []


def _is_data(file: Path, suffixes: Sequence[str]) -> bool:
    name = unpacked_name(file)
    return name.suffix.lower() in suffixes or (name != file and name.suffix.lower() == ".json")


def _describes_dataset(file: Path) -> bool:
    return file.name == "dataset_dict.json" or (
        file.name == "state.json" and file.with_name("dataset_info.json").is_file()
    )


def _saved_tables(key: str, index: Path, splits: Sequence[str]) -> list[Path]:
    """What `save_to_disk` wrote. The folder may also hold the tables that `map` has cached since."""
    try:
        listed = json.loads(index.read_bytes())
        if index.name == "state.json":
            return [index.with_name(each["filename"]) for each in listed["_data_files"]]
        names = list(listed["splits"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{index} is not as `datasets` saves it. Save the dataset again.") from None
    chosen = [name for name in splits if name in names]
    if not chosen:
        raise InputError(
            f"{index.parent} has no {splits[0]} split, only {abridge(names)}. Set {key} to one split's folder."
        )
    if len(names) > 1:
        log.info("%s reads the %s split of %s.", key, chosen[0], index.parent)
    return _saved_tables(key, index.parent / chosen[0] / "state.json", splits)
