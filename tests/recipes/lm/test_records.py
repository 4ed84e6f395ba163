import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from onward import InputError
from onward.recipes.lm.records import RECORDS, TRAINING, VALIDATION, find_data, records, without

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


def read(path, splits=TRAINING):
    files = find_data("data.path", path, RECORDS, splits)
    return [record for record, _ in records("data.path", path, files=files)]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_records_and_their_places(tmp_path, name):
    (file := tmp_path / name).write_bytes(FILES[name])
    unit = "Row" if "parquet" in name else "Line"
    assert list(records("data.path", file)) == [(row, f"{unit} {row['n'] + 1} of {file}") for row in ROWS]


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
    assert read(tmp_path / "saved", splits=VALIDATION) == ROWS[4:]
    with pytest.raises(InputError, match="no dev split, only train, test"):
        read(tmp_path / "saved", splits=["dev"])


def test_files_named_for_validation_are_not_trained_on_silently(tmp_path, caplog):
    def warned(*names, held_out=()):
        caplog.clear()
        files = [tmp_path / name for name in names]
        kept = without(files, [tmp_path / name for name in held_out], "data")
        assert len(kept) == len(names) - len(held_out)
        return caplog.text.partition("WARNING")[2]

    hub = ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"]
    assert "test-00000" in warned(*hub)
    assert "valid" in warned("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt", held_out=["wiki.test.txt"])
    assert "validation" in warned("train/0.jsonl", "validation/0.jsonl")
    assert not warned(*hub, held_out=hub[1:])
    assert not warned("test/train-0.jsonl", "test/train-1.jsonl", "test/latest.jsonl")
    assert not warned("a.txt", "test.txt")
