"""`data=labelled_text`: records with a text and the name of its class."""

import hashlib
import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.checks import Count, Fraction, checked
from onward.recipes.files import hold_out, open_sets
from onward.recipes.huggingface import pretrained, unloadable
from onward.recipes.text_files import RECORDS, TextFiles
from onward.recipes.tokenizers import Characters, as_transformers, from_info, from_json
from onward.recipes.windows import PADDING

USUAL_CONTEXT = 512


class Row(NamedTuple):
    number: int  # among the records of its files, from 0
    text: str
    label: str  # empty if it has none
    place: str


@dataclass(eq=False)
class LabelledTexts:
    """Each sample is a text and its class, which is -100 where it has none."""

    rows: list[Row]
    classes: list[int]

    @cached_property
    def fingerprint(self) -> str:
        content = json.dumps([(row.text, row.label) for row in self.rows])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.rows[index].text, self.classes[index]

    def prediction_columns(self, indices: list[int]) -> dict[str, list[Any]]:
        rows = [self.rows[index] for index in indices]
        return {"index": [row.number for row in rows], "text": [row.text for row in rows]}


def encode(tokenizer: Any, texts: list[str]) -> dict[str, Tensor]:
    """A model's arguments. It needs a token in each row, which not every tokenizer gives an empty text."""
    texts = [text if text.strip() or tokenizer.encode(text) else tokenizer.pad_token for text in texts]
    return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))


def collate(tokenizer: Any, samples: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
    texts, classes = zip(*samples, strict=True)
    return encode(tokenizer, list(texts)), torch.tensor(classes)


def load_tokenizer(name: object, saved: str | None, context: int | None) -> Any:
    """It knows how to pad and where to cut, so that whoever loads an export does both as the run did."""
    if saved is None:
        tokenizer = pretrained("AutoTokenizer", "data.tokenizer", name)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what the library makes of a folder without one
            raise unloadable("data.tokenizer", name, "it has no tokenizer")
        limits = [tokenizer.model_max_length, USUAL_CONTEXT]
        with suppress(InputError, AttributeError):  # a tokenizer alone, or a model that takes any length
            limits.append(pretrained("AutoConfig", "data.tokenizer", name).max_position_embeddings)
        context = context or min(each for each in limits if each > 0)
    kept = from_info(tokenizer) if saved is None else from_json(saved)
    if isinstance(kept, Characters):
        raise InputError("These weights were trained on characters. Name a Hugging Face model as model.name.")
    tokenizer = as_transformers(kept)
    tokenizer.model_max_length = context or min(tokenizer.model_max_length, 1 << 20)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def _cell(record: dict[str, Any], column: str) -> Any:
    """Under that name, or else under it in another letter case."""
    return record.get(column, next((record[key] for key in record if key.lower() == column.lower()), ...))


def read(files: TextFiles, label: str, *, labelled: bool) -> list[Row]:
    if plain := [file.path for file in files.files if file.kind not in RECORDS]:
        raise InputError(f"{plain[0]} has no columns. Save it as one of {', '.join(RECORDS)}.")
    rows = []
    for number, (record, place) in enumerate(files.records()):
        text = _cell(record, files.field)
        value = _cell(record, label)
        if not isinstance(text, str):
            raise InputError(f"{place} has {files.fault(record)}")
        if value is ... and labelled:
            raise InputError(
                f"{place} has no field {label!r}, only {abridge(map(repr, record))}. "
                "Set data.label to the one that names the class."
            )
        if isinstance(value, list | dict):
            raise InputError(f"{place} has several values in {label!r}. Give each text one class.")
        missing = value in (None, ...) or (isinstance(value, float) and math.isnan(value))
        name = "" if missing else unicodedata.normalize("NFC", str(value).strip())
        name = re.sub(r"^(-?\d+)\.0$", r"\1", name)  # as pandas writes whole numbers in a column with gaps
        if labelled and not name:
            raise InputError(f"{place} has nothing in {label!r}. Give it a class, or remove it.")
        rows.append(Row(number, text.replace("\r\n", "\n"), name, place))
    if not rows:
        raise files.empty("records")
    return rows


def names_in(rows: list[Row], label: str) -> list[str]:
    """In the order of their numbers if they are such, so that the label 10 is the class 10."""
    spellings: dict[str, Row] = {}
    for row in rows:
        if (first := spellings.setdefault(row.label.lower(), row)).label != row.label:
            raise InputError(
                f"{row.place} has the class {row.label!r}, and {first.place} has {first.label!r}. "
                "Write them in the same letter case, or give them different names."
            )
    names = sorted(row.label for row in spellings.values())
    if len(names) < 2 or len(names) > max(20, 0.9 * len(rows)):
        raise InputError(
            f"The {len(rows):,} records have {len(names):,} different values in {label!r} ({abridge(names, 3)}). "
            "Set data.label to a column that sorts them into two or more classes."
        )
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names


def with_classes(rows: list[Row], names: list[str], *, numbered: bool, labelled: bool) -> LabelledTexts:
    known = {} if labelled else {"": PADDING, "-1": PADDING}  # the Hub's test sets hide their labels so
    if numbered and not any(map(str.isdigit, names)):
        known |= {str(index): index for index in range(len(names))}
    known |= {name: index for index, name in enumerate(names)}
    if odd := next((row for row in rows if row.label not in known), None):
        raise InputError(
            f"{odd.place} has the class {odd.label!r}, and the model's are {abridge(map(repr, names))}. "
            "Mend or remove it, or train on some texts of that class."
        )
    return LabelledTexts(rows, [known[row.label] for row in rows])


def split_rows(rows: list[Row], fraction: float) -> tuple[list[Row], list[Row]]:
    """The copies of a text stay together, or validation would score what was trained on."""
    texts: dict[str, list[str]] = {}
    for text, label in {row.text.strip().lower(): row.label for row in rows}.items():
        texts.setdefault(label, []).append(text)
    held = {text for each in hold_out(texts, fraction)[1].values() for text in each}
    if not held:
        raise InputError(
            "No class has a text to spare for validation. Give more, or set data.val_fraction=0."
        )
    sides: tuple[list[Row], list[Row]] = [], []
    for row in rows:
        sides[row.text.strip().lower() in held].append(row)
    return sides


@checked("data")
def labelled_text(
    path: str | None = None,
    tokenizer: str | None = None,
    field: str = "text",
    label: str = "label",
    context: Count | None = None,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    names: list[str] | None = None,
    class_names: list[str] | None = None,
    tokenizer_json: str | None = None,
) -> Data:
    """`names` stand for the labels 0, 1, ... `class_names` are those of a trained model, which needs no labels."""
    named = Path(str(path)).expanduser().exists() or re.search(r"^hf://|[*?[]", str(path))
    if class_names and test_path is not None and not named:  # a trained model does without its training files
        path, val_path, test_path = test_path, None, None
    sets = open_sets(path, val_path, test_path, split, encoding, field, suffixes=RECORDS)
    labelled = {key: not class_names and key != "test_path" for key in sets}
    rows = {key: read(files, str(label), labelled=labelled[key]) for key, files in sets.items()}
    classes = class_names or [str(name) for name in names or names_in(rows["path"], label)]
    if class_names and not (named and any(row.label for row in rows["path"])):
        rows.setdefault("test_path", rows["path"])
    elif "val_path" not in rows and val_fraction:
        rows["path"], rows["val_path"] = split_rows(rows["path"], val_fraction)
    made = {
        key: with_classes(each, classes, numbered=bool(names), labelled=labelled.get(key, not class_names))
        for key, each in rows.items()
    }
    loaded = load_tokenizer(tokenizer, tokenizer_json, context)
    info = {
        "class_names": classes,
        "num_classes": len(classes),
        "tokenizer": loaded,
        "vocab_size": len(loaded),
        "context": loaded.model_max_length,
        "pad_token_id": loaded.pad_token_id,
        "chat": False,
    }
    val = made.get("val_path")
    return Data(made["path"], val, test=made.get("test_path"), collate=partial(collate, loaded), info=info)
