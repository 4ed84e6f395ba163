import gzip
import json
from itertools import chain

import pyarrow
import pytest
from pyarrow import parquet

from onward import InputError
from onward.recipes.files import Found, open_sets
from onward.recipes.text_files import RECORDS, TextFiles

ROWS = [{"text": f"café {n}", "n": n} for n in range(5)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def table():
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES,
    "b.JSONL.GZ": gzip.compress(LINES),
    "c.json.zst": zstd(LINES[:30]) + zstd(LINES[30:]),
    "d.parquet": table(),
    "e.parquet.gz": gzip.compress(table()),
    "f.parquet.zst": zstd(table()),
}


def records(path, split=None):
    return TextFiles("data.path", path, Found("data.path", path, RECORDS).whole(split), None).records()


def find_splits(path, **options):
    """The files to train, validate and test on."""
    sets = open_sets(path, **options)
    keys = "path", "val_path", "test_path"
    return [[file.path for file in sets[key].files] if key in sets else [] for key in keys]


def read(path, split=None):
    return [record for record, _ in records(path, split=split)]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_records_and_their_places(tmp_path, name):
    (file := tmp_path / name).write_bytes(FILES[name])
    unit = "Row" if "parquet" in name else "Line"
    assert list(records(file)) == [(row, f"{unit} {row['n'] + 1} of {file}") for row in ROWS]


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][:-9])
    with pytest.raises(InputError, match=name):
        read(tmp_path / name)


def test_a_folder_gives_every_kind_but_no_archive_beside_its_content_and_no_notes(tmp_path):
    for name, content in {**FILES, "a.jsonl.gz": gzip.compress(LINES), "notes.json": b"{}"}.items():
        (tmp_path / name).write_bytes(content)
    assert read(tmp_path) == ROWS * len(FILES)


def test_a_saved_dataset_gives_its_own_rows_and_one_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": datasets.Dataset.from_list(ROWS[:4]), "test": datasets.Dataset.from_list(ROWS[4:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda row: {"n": -1})  # leaves a table there
    assert read(tmp_path) == read(tmp_path / "saved") == read(tmp_path / "saved/train") == ROWS[:4]
    assert read(tmp_path / "saved", split="test") == ROWS[4:]
    with pytest.raises(InputError, match="no dev split, only train, test"):
        read(tmp_path / "saved", split="dev")


def test_a_dataset_with_one_split_is_read_whatever_that_is_called(tmp_path):
    datasets = pytest.importorskip("datasets")
    for name in ("train", "test"):
        datasets.DatasetDict({name: datasets.Dataset.from_list(ROWS)}).save_to_disk(tmp_path / name)
    found = find_splits(tmp_path / "test", val_path=tmp_path / "train")
    assert [[file.parent.name for file in files] for files in found] == [["test"], ["train"], []]


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("data/train-00000-of-00001.parquet", "", "data/test-00000-of-00001.parquet"),
        ("extra.txt wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train/0.jsonl train/test.jsonl", "validation/0.jsonl", ""),
        ("Training.csv", "dev.csv", "test.csv"),
        ("part-0.jsonl part-1.jsonl", "validation.jsonl", "test.jsonl"),
        ("data.jsonl", "", "test.jsonl"),
        ("test-0.jsonl test-1.jsonl", "", ""),
        ("test/latest.jsonl test/train-0.jsonl test/train-1.jsonl", "", ""),
        ("a.txt test.txt valley.txt", "", ""),
        ("test_model.py train.py val.py", "", ""),
    ],
)
@pytest.mark.parametrize("glob", ["", "**/*.*"])
def test_files_that_are_named_for_validation_or_testing_are_held_out(tmp_path, glob, train, val, test):
    expected = [[tmp_path / name for name in names.split()] for names in (train, val, test)]
    for file in chain(*expected):
        file.parent.mkdir(exist_ok=True)
        file.write_text("text\n")
    assert find_splits(tmp_path / glob) == expected


def test_code_is_held_out_where_its_folders_are_all_named_for_splits(tmp_path):
    expected = [[tmp_path / name] for name in ("train/test_a.py", "validation/b.py", "test/train.py")]
    for file in chain(*expected):
        file.parent.mkdir()
        file.write_text("pass\n")
    assert find_splits(tmp_path) == expected
    (tmp_path / "setup.py").write_text("pass\n")
    assert len(find_splits(tmp_path)[0]) == 4


def test_rows_are_not_read_again_from_the_file_that_they_were_converted_from(tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_bytes(LINES)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    (tmp_path / "rows.csv").write_text("text,n\n" + "".join(f"{row['text']},0\n" for row in ROWS))
    assert read(tmp_path) == ROWS
    assert "left out: rows.csv, rows.json" in caplog.text
    (tmp_path / "rows.jsonl").unlink()
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", LINES.decode()), ("a.csv", "text\na\n")])
def test_records_in_unmarked_utf_16_are_refused_for_their_encoding(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-16-le")
    with pytest.raises(InputError, match=r"data\.encoding=utf-16-le"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["rows.jsonl", "data/trainset.jsonl"])
def test_the_scripts_and_prompts_beside_a_corpus_are_not_taken_for_it(tmp_path, name):
    (tmp_path / "data").mkdir()
    for each in (name, name.replace("train", "test")):
        (tmp_path / each).write_bytes(LINES)
    for script in ("fetch.sh", "clean.py", "count.py"):
        (tmp_path / script).write_text("#\n" * 1000)
    assert find_splits(tmp_path)[0] == [tmp_path / name]
    (tmp_path / "prompts.json").write_text('[{"prompt": "Once"}]')
    assert find_splits(tmp_path)[0] == [tmp_path / name]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,"size, cm"\n  a,1\n'),
        ("a.tsv", "text\tsize, cm\n  a\t1\n"),
        ("a.csv", '\ufeff\r\n\r\ntext;"size, cm"\r\n  a;1\r\n'),
        ("a.jsonl", '{"text": "  a", "size, cm": "1"}\r\n\x1a'),
    ],
)
def test_what_is_around_the_rows_does_not_change_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [(row["text"], row["size, cm"]) for row in read(tmp_path / name)] == [("  a", "1")]
