"""From what a user types as a path to the files and splits it means, in an order that is the same on every machine."""

import glob
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import first_line, hf_extra, unreadable
from onward.recipes.text_files import (
    DELIMITED,
    PROSE,
    RECORDS,
    TextFiles,
    is_source_code,
    suffix,
    unpacked_name,
)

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
HUB_NAME = re.compile(r"hf://(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")

T = TypeVar("T")
Sets = dict[str, TextFiles]  # under those of path, val_path and test_path that have files


def name_order(path: Path) -> tuple[str, ...]:
    # macOS decomposes accents in file names.
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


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


def matches(key: str, path: object) -> list[Path]:
    """One file, or a glob's."""
    if os.path.isfile(place := expand(key, path)):
        return [place]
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
    found = {root / match for match in glob.glob(str(pattern), root_dir=root, recursive=True)}
    if files := sorted(filter(os.path.isfile, found), key=name_order):
        return files
    hint = "" if place.is_absolute() else f"; a relative one starts at {Path.cwd()}"
    raise InputError(f"{key}={path} matches no file. Check the path{hint}.")


def open_sets(
    path: object,
    val_path: object = None,
    test_path: object = None,
    split: str | None = None,
    encoding: str | None = None,
    field: str = "text",
    document: str | None = None,
    suffixes: Sequence[str] = TEXTS,
    section: str = "data",
) -> Sets:
    """What is trained on, and what is held out: the files that are named, or else the splits that `path` has.

    No file is trained on and held out too, unless that would leave nothing to train on.
    """
    found = Found(f"{section}.path", path, suffixes, field)
    train = found.choose(TRAINING) if split is None else found.split(split)

    def held_out(key: str, given: object, names: Sequence[str]) -> list[Path]:
        if given is not None:
            return Found(f"{section}.{key}", given, suffixes, field).choose((*names, *TESTING))
        return _without(found.first(names), train) if split is None else []

    val = held_out("val_path", val_path, VALIDATION)
    test = held_out("test_path", test_path, TESTING)
    if test_path is None:
        test = _without(test, val)
    elif val_path is None:
        val = _without(val, test)
    if not (kept := _without(train, [*val, *test])):
        log.warning(
            f"{section}.val_path or test_path names every file of its path, so it scores what it trains on.",
            extra={"kept": True},
        )
    for files, given, purpose in ((val, val_path, "validation"), (test, test_path, "testing")):
        if kept and files and (given is None or _without(train, files) != train):
            log.info(f"{section}.path has files for {purpose}. They are not trained on: {abridge(files, 3)}.")
    named = ("path", path, kept or train), ("val_path", val_path, val), ("test_path", test_path, test)
    return {
        key: TextFiles(
            f"{section}.{key if given else 'path'}", given or path, files, encoding, field, document
        )
        for key, given, files in named
        if files
    }


def hold_out(classes: dict[str, list[T]], fraction: float) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    """The same share of each class, whatever the run's seed, so that runs can be compared."""
    train = {}
    val = {}
    for name, members in classes.items():
        shuffled = [members[index] for index in np.random.RandomState(0).permutation(len(members))]
        count = min(max(1, round(len(members) * fraction)), len(members) - 1) if fraction else 0
        train[name] = shuffled[count:]
        val[name] = shuffled[:count]
    return train, val


def _without(files: list[Path], others: list[Path]) -> list[Path]:
    real = {os.path.realpath(file) for file in others}
    return [file for file in files if os.path.realpath(file) not in real]


class Found:
    """Owns what one setting names: the splits that a dataset declares, and loose files, whose names may tell theirs.

    `path` is a file, a glob, a folder with files of these `suffixes`, a saved dataset, or an `hf://` name.
    """

    def __init__(self, key: str, path: object, suffixes: Sequence[str] = TEXTS, field: str = "text") -> None:
        self._key = key
        self._name = f"{key}={path}"
        self.declared: dict[str, Callable[[], list[Path]]] = {}
        self.files: list[Path] = []
        if isinstance(path, str) and path.startswith("hf://"):
            dataset = HubDataset(key, path)
            self.declared = dataset.declared_splits()
            path = None if self.declared else dataset.download()
        if not self.declared:
            folder = expand(key, path)
            self.files = self._search(folder, suffixes, str(field)) if folder.is_dir() else matches(key, path)
        root = os.path.commonpath([file.absolute().parent for file in self.files] or [Path()])
        self._names = {file: str(file.absolute().relative_to(root)).lower() for file in self.files}
        roles = {file: _role(name) for file, name in self._names.items()}
        if any(map(is_source_code, self.files)):  # a repository's train.py and tests are no splits
            roles = {file: _role(os.path.dirname(name)) for file, name in self._names.items()}
            roles = roles if all(roles.values()) else {}
        announced = TRAINING in roles.values() or any(map(PLAINLY_HELD_OUT.match, self._names.values()))
        trained = [role in (TRAINING, None) for role in roles.values()]
        self._roles = roles if announced and any(trained) and not all(trained) else {}

    def whole(self, split: str | None = None) -> list[Path]:
        """The files of `split`. Without one, all of a folder or glob, or the training split of a dataset."""
        if split is not None:
            return self.split(split)
        return self.choose(TRAINING) if self.declared else self.files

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
        section, _, setting = self._key.rpartition(".")
        cure = f"Set {section}.split to one." if setting == "path" else "Name files."
        known = abridge(self.declared or self._names.values())
        raise InputError(f"{self._name} has no {name} split, only {known}. {cure}")

    def _search(self, folder: Path, suffixes: Sequence[str], field: str) -> list[Path]:
        below = files_below(folder)
        saved = []
        others = set(below)
        # Sorted by depth, a dict of splits comes before the splits that it holds.
        for file in sorted(below, key=lambda file: len(file.parts)):
            state = file.name == "state.json" and file.with_name("dataset_info.json").is_file()
            if file in others and (state or file.name == "dataset_dict.json"):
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
                f"{self._name} has no {', '.join(suffixes)} files. Name a file, or a glob such as '{folder}/*'."
            )
        if left_out := sorted(others - loose, key=name_order):
            names = abridge((file.relative_to(folder) for file in left_out), 3)
            log.warning(
                f"{self._name} has files of other kinds, which are left out: {names}.", extra={"kept": True}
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


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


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


def _is_data(path: Path, fields: Sequence[str]) -> bool:
    """JSON and CSV files are as often notes about the data beside them."""
    if path.suffix.lower() not in (".json", *DELIMITED):
        return True
    with suppress(InputError, StopIteration):
        return not next(TextFiles("", path, [path], "latin-1").records())[0].keys().isdisjoint(fields)
    return False


class HubDataset:
    """A dataset on the Hugging Face Hub: `hf://owner/name[@revision][/subset, folder or glob]`.

    Only the files that are asked for are downloaded, and without a network the library's cache serves.
    """

    def __init__(self, key: str, path: str) -> None:
        if not (named := HUB_NAME.fullmatch(path)):
            raise InputError(f"{key}={path} names no dataset. Write hf://owner/name.")
        self._key = key
        self._path = path
        self._repository, self._revision, self._inside = named.groups("")

    def declared_splits(self) -> dict[str, Callable[[], list[Path]]]:
        """Those that the dataset's card lists, each with what fetches its files."""
        card = self._download(["README.md"]) / "README.md"
        try:
            data = hf_extra("huggingface_hub").metadata_load(card) if card.is_file() else None
            subsets = {each["config_name"]: each for each in (data or {}).get("configs") or []}
        except (ValueError, KeyError, TypeError, yaml.YAMLError):
            raise InputError(
                f"The card of {self._path} cannot be read. Download its files, and name those."
            ) from None
        defaults = [name for name, each in subsets.items() if each.get("default") or name == "default"]
        if not self._inside and not defaults and len(subsets) > 1:
            raise InputError(
                f"{self._key}={self._path} has the subsets {abridge(subsets, 8)}. "
                f"Name one, as in {self._path}/{next(iter(subsets))}."
            )
        name = self._inside or next(iter(defaults or subsets), "")
        subset = subsets.get(name, {})
        if not (listed := _listed(subset.get("data_files"))):
            self._inside = subset.get("data_dir", "" if subset else self._inside)
            return {}
        splits: list[Any] = listed if isinstance(listed[0], dict) else [{"split": "train", "path": listed}]
        folder = Path(subset.get("data_dir", ""))
        return {
            each["split"]: partial(self._files, [(folder / one).as_posix() for one in _listed(each["path"])])
            for each in splits
        }

    def download(self) -> Path:
        """The folder, file or glob that is named."""
        inside = self._inside.strip("/")
        return self._download([inside.replace("**/", "*"), f"{inside}/*"] if inside else None) / inside

    def _files(self, patterns: list[str]) -> list[Path]:
        folder = self._download([pattern.replace("**/", "*") for pattern in patterns])
        return list(dict.fromkeys(file for each in patterns for file in matches(self._key, folder / each)))

    def _download(self, patterns: list[str] | None) -> Path:
        fetch = hf_extra("huggingface_hub").snapshot_download
        revision = self._revision or None
        try:
            return Path(
                fetch(self._repository, repo_type="dataset", revision=revision, allow_patterns=patterns)
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._key}={self._path} cannot be fetched: {first_line(error)}. "
                "Check the name and the network. A private dataset needs `hf auth login`."
            ) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
