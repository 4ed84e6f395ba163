"""The one reader of language data: from a setting to its files, split by split, and to their records."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from onward import InputError
from onward.errors import abridge
from onward.recipes.lm.hub import HubDataset
from onward.recipes.paths import expand, files_below, find_files, name_order
from onward.recipes.text_files import (
    DELIMITED,
    PROSE,
    Record,
    TextFiles,
    is_source_code,
    suffix,
    unpacked_name,
)
from onward.recipes.text_files import RECORDS as RECORDS

log = logging.getLogger(__name__)

TEXTS = (".txt", *RECORDS)
TRAINING = ("train", "training")
VALIDATION = ("validation", "val", "valid", "dev", "eval")
TESTING = ("test", "testing")
# By these a table of chats or prompts is told from notes.
FIELDS = ("text", "messages", "conversations", "conversation", "prompt", "instruction")
# Beside no file that is named for training, other names may mean anything.
PLAINLY_HELD_OUT = re.compile(r"(val|valid|validation|test(?!\.txt|/))(/|[-_.\d]*(of[-_.\d]*)?\.)")
NOTES = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.(txt|md|rst|json))?", re.IGNORECASE)


def records(
    key: str,
    path: object,
    encoding: str | None = None,
    files: list[Path] | None = None,
    split: str | None = None,
) -> Iterator[Record]:
    """Each object or row that the setting `key` names, with its place, as in "Line 3 of a.jsonl".

    A table's row has None in the columns that it does not use, and a CSV's has "".
    `files` are those to read, if they have been found already.
    """
    reader = TextFiles(key, path, encoding, "", files or find_data(key, path, RECORDS, split))
    return (record for file in reader.files for record in reader.records_in(file))


def find_data(
    key: str,
    path: object,
    suffixes: Sequence[str] = RECORDS,
    split: str | None = None,
    field: str = "text",
) -> list[Path]:
    """The files of `split`. Without one, all of a folder or glob, or the training split of a dataset that has several.

    `path` is a file, a glob, a folder with files of these kinds, a saved dataset, or an `hf://` name.
    """
    found = Found(key, path, suffixes, field)
    if split is not None:
        return found.split(split)
    return found.choose(TRAINING) if found.declared else found.files


class Splits(NamedTuple):
    """No file is in `train` and in another, unless that would leave nothing to train on."""

    train: list[Path]
    val: list[Path]
    test: list[Path]


def find_splits(
    path: object,
    val_path: object = None,
    test_path: object = None,
    split: str | None = None,
    suffixes: Sequence[str] = RECORDS,
    field: str = "text",
    section: str = "data",
) -> Splits:
    """What is trained on, and what is held out: the files that are named, or else the splits that `path` has."""
    found = Found(f"{section}.path", path, suffixes, field)
    train = found.choose(TRAINING) if split is None else found.split(split)
    held_out = []
    for key, given, names in (("val_path", val_path, VALIDATION), ("test_path", test_path, TESTING)):
        if given is not None:
            other = Found(f"{section}.{key}", given, suffixes, field)
            held_out.append(other.choose((*names, *TESTING)))
        else:
            held_out.append(_without(found.first(names), train) if split is None else [])
    val, test = held_out
    if val_path is None and test_path is not None:
        val = _without(val, test)
    if test_path is None:
        test = _without(test, val)
    if not (kept := _without(train, [*val, *test])):
        log.warning(
            f"{section}.val_path or test_path names every file of its path, so it scores what it trains on.",
            extra={"kept": True},
        )
    for files, given, purpose in ((val, val_path, "validation"), (test, test_path, "testing")):
        if kept and files and (given is None or _without(train, files) != train):
            log.info(f"{section}.path has files for {purpose}. They are not trained on: {abridge(files, 3)}.")
    return Splits(kept or train, val, test)


def text_sets(
    path: object, val_path: object, test_path: object, split: str | None, encoding: str | None, field: str
) -> dict[str, TextFiles]:
    """A reader for each of `path`, `val_path` and `test_path` that has files."""
    given = {"path": path, "val_path": val_path, "test_path": test_path}
    found = find_splits(path, val_path, test_path, split, TEXTS, str(field))
    return {
        key: TextFiles(f"data.{key if given[key] else 'path'}", given[key] or path, encoding, field, files)
        for key, files in zip(given, found, strict=True)
        if files
    }


def _without(files: list[Path], others: list[Path]) -> list[Path]:
    real = {os.path.realpath(file) for file in others}
    return [file for file in files if os.path.realpath(file) not in real]


class Found:
    """Owns what one setting names: the splits that a dataset declares, and loose files, whose names may tell theirs."""

    def __init__(self, key: str, path: object, suffixes: Sequence[str], field: str) -> None:
        self._key = key
        self._path = path
        self.declared: dict[str, Callable[[], list[Path]]] = {}
        self.files: list[Path] = []
        if isinstance(path, str) and path.startswith("hf://"):
            dataset = HubDataset(key, path)
            self.declared = dataset.declared_splits()
            path = None if self.declared else dataset.download()
        if not self.declared:
            folder = expand(key, path)
            self.files = (
                self._search(folder, suffixes, field) if folder.is_dir() else find_files(key, path, ())
            )
        root = os.path.commonpath([file.absolute().parent for file in self.files] or [Path()])
        self._names = {file: str(file.absolute().relative_to(root)).lower() for file in self.files}
        roles = {file: _role(name) for file, name in self._names.items()}
        if any(map(is_source_code, self.files)):  # a repository's train.py and tests are no splits
            roles = {file: _role(os.path.dirname(name)) for file, name in self._names.items()}
            roles = roles if all(roles.values()) else {}
        announced = TRAINING in roles.values() or any(map(PLAINLY_HELD_OUT.match, self._names.values()))
        trained = [role in (TRAINING, None) for role in roles.values()]
        self._roles = roles if announced and any(trained) and not all(trained) else {}

    def first(self, names: Sequence[str]) -> list[Path]:
        """The files of the first of these splits that there is. Those that are named for none are for training."""
        for name in names:
            loose = [file for file in self.files if name in (self._roles.get(file) or TRAINING)]
            if files := self.declared.get(name, list)() + loose:
                return files
        return []

    def choose(self, names: Sequence[str]) -> list[Path]:
        """The first of these splits, or all the files if there is only one."""
        if len(self.declared) < 2 and not self._roles:
            return self.first([*self.declared, *TRAINING])
        return self.first(names) or self.split(names[0])

    def split(self, name: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(str(name).lower())}(?![a-z])")
        if files := self.first([name]) or [file for file, each in self._names.items() if word.search(each)]:
            return files
        raise InputError(
            f"{self._key}={self._path} has no {name} split, only {abridge(self.declared or self._names.values())}. "
            + (
                f"Set {self._key.removesuffix('path')}split to one."
                if self._key.endswith(".path")
                else "Name files."
            )
        )

    def _search(self, folder: Path, suffixes: Sequence[str], field: str) -> list[Path]:
        below = files_below(folder)
        saved = []
        others = set(below)
        # Sorted by depth, a dict of splits comes before the splits that it holds.
        for file in sorted(below, key=lambda file: len(file.parts)):
            if file in others and _describes_dataset(file):
                saved += self._saved_tables(file)
                others = {other for other in others if file.parent not in other.parents}
        # An archive often lies beside what was unpacked from it.
        others -= {file for file in others if file != unpacked_name(file) and unpacked_name(file) in others}
        others -= {file for file in others if NOTES.fullmatch(file.name)}
        readable = {file for file in others if suffix(file) in suffixes}
        fields = (field,) if ".txt" in suffixes and field != "prompt" else FIELDS
        sure = {file for file in readable if _is_data(file, fields)}
        # A shard or a split that starts wrong is refused when it is read, and not passed over.
        shards = {re.sub(r"\d", "", file.name) for file in sure}
        sure |= {file for file in readable if re.sub(r"\d", "", file.name) in shards}
        loose = sure = sure | {
            file for file in readable if file.stem.lower() in (*TRAINING, *VALIDATION, *TESTING)
        }
        if not saved and not self.declared:
            loose = sure or readable
            code = {file for file in others if is_source_code(file) or suffix(file) in PROSE}
            tables = [file.relative_to(folder) for file in sure if suffix(file) in RECORDS]
            if ".txt" in suffixes and len(code) > len(sure) and _size(code - loose) > _size(loose):
                dataset = any(len(file.parts) == 1 or _role(str(file).lower()) == TRAINING for file in tables)
                loose = loose if dataset else code  # a repository, and not data with scripts beside it
        loose -= _converted(loose)
        if not (saved or self.declared or loose):
            raise InputError(
                f"{self._key}={self._path} has no {', '.join(suffixes)} files. "
                f"Name a file, or a glob such as '{folder}/*'."
            )
        if left_out := sorted(others - loose, key=name_order):
            names = abridge((file.relative_to(folder) for file in left_out), 3)
            log.warning(
                f"{self._key}={self._path} has files of other kinds, which are left out: {names}.",
                extra={"kept": True},
            )
        return saved + sorted(loose, key=name_order)

    def _saved_tables(self, index: Path) -> list[Path]:
        """What `save_to_disk` wrote. The folder may also hold the tables that `map` has cached since."""
        try:
            listed = json.loads(index.read_bytes())
            if index.name == "state.json":
                return [index.with_name(each["filename"]) for each in listed["_data_files"]]
            names = list(listed["splits"])
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{index} is not as `datasets` saves it. Save the dataset again.") from None
        for name in names:
            tables = self.declared.get(name, list)() + self._saved_tables(index.parent / name / "state.json")
            self.declared[name] = tables.copy
        return []


def _role(name: str) -> Sequence[str] | None:
    """The split that the outermost part of a path names. Words among spaces are those of a title."""
    for part in Path(name).parts:
        words = set() if " " in part else {word.removesuffix("set") for word in re.findall("[a-z]+", part)}
        if roles := [role for role in (TRAINING, VALIDATION, TESTING) if words.intersection(role)]:
            return roles[0]
    return None


def _converted(files: set[Path]) -> set[Path]:
    """The JSON and CSV files that lie beside a namesake of another kind, as `a.csv` does beside `a.jsonl`."""
    kinds = (".json", *DELIMITED)
    data = sorted((file for file in files if suffix(file) in TEXTS), key=name_order)
    data.sort(key=lambda file: kinds.index(suffix(file)) if suffix(file) in kinds else -1)
    first = {unpacked_name(file).with_suffix(""): file for file in reversed(data)}
    return {file for file in data if suffix(file) in kinds} - set(first.values())


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _is_data(file: Path, fields: Sequence[str]) -> bool:
    """JSON and CSV files are as often notes about the data beside them."""
    if file.suffix.lower() not in (".json", *DELIMITED):
        return True
    reader = TextFiles("", file, "latin-1", "", [file])
    with suppress(InputError, StopIteration), closing(reader.records_in(file)) as rows:
        return not next(rows)[0].keys().isdisjoint(fields)
    return False


def _describes_dataset(file: Path) -> bool:
    return file.name == "dataset_dict.json" or (
        file.name == "state.json" and file.with_name("dataset_info.json").is_file()
    )
