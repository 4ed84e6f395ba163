import bz2
import codecs
import gzip
import json
import lzma
import tarfile
import tracemalloc
import unicodedata

import pyarrow.parquet
import pytest
import torch

from onward import InputError
from onward.recipes import text_files
from onward.recipes.text import text

LINES = [f"Line {n}: café, naïve, Ångström, 한글 and 😀." for n in range(40)]
CLEAN = "".join(line + "\n" for line in LINES)
RECORDS = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)


def whole_text(data):
    return data.info["tokenizer"].decode([*data.train.tokens, *data.val.tokens])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAVED = {
    "clean": str.encode,
    "utf-8 with a mark": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: codecs.BOM_UTF16_LE + s.encode("utf-16-le"),
    "big-endian utf-16": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "big-endian utf-32": lambda s: codecs.BOM_UTF32_BE + s.encode("utf-32-be"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "no final newline": lambda s: s.rstrip().encode(),
    "blank lines at the end": lambda s: (s + "\n" * 20).encode(),
    "marked files joined by cat": lambda s: b"".join(x.encode("utf-8-sig") for x in s.splitlines(True)),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize(("name", "content"), [("a.TXT", CLEAN), ("a.JSONL", RECORDS)], ids=["text", "jsonl"])
def test_every_way_of_saving_gives_the_clean_text(tmp_path, monkeypatch, form, name, content):
    expected = text(write(tmp_path / "clean.txt", CLEAN)).train.fingerprint
    monkeypatch.setattr(text_files, "PIECE", 7)  # so that pieces end inside CRLFs and before marks
    data = text(write(tmp_path / name, SAVED[form](content)))
    assert whole_text(data) == CLEAN
    assert data.train.fingerprint == expected


def test_accents_stay_as_they_were_written(tmp_path):
    content = unicodedata.normalize("NFD", CLEAN) + CLEAN
    data = text(write(tmp_path / "a.txt", content))
    assert whole_text(data) == content
    assert data.info["tokenizer"].encode(content) == [*data.train.tokens, *data.val.tokens]


def test_json_lines_may_have_blank_lines_escapes_and_another_field(tmp_path):
    records = (json.dumps({"body": line}) for line in LINES)
    assert whole_text(text(write(tmp_path / "a.jsonl", "\n \n".join(records)), field="body")) == CLEAN


@pytest.mark.parametrize("path", ["~/mes données [1]", "~/mes données [1]/**/*.txt"])
def test_a_folder_or_glob_is_its_files_in_name_order(tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "mes données [1]"
    write(folder / "c.txt", CLEAN[900:])
    write(folder / "b" / "deep.TXT", CLEAN[300:900].encode("utf-16"))
    write(folder / "a.txt", CLEAN[:300])
    for stray in ("._a.txt", ".git/x.txt", "cover.png", "README.md"):
        write(folder / stray, b"\x00\x05\x16")
    assert whole_text(text(path)) == CLEAN


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_marked_file_is_read_by_its_mark_among_files_of_a_named_encoding(tmp_path, marked):
    write(tmp_path / "a.txt", "déjà vu\n".encode("cp1252") * 50)
    write(tmp_path / "b.txt", CLEAN.encode(marked))
    assert whole_text(text(tmp_path, encoding="cp1252")) == "déjà vu\n" * 50 + CLEAN


def test_text_that_begins_like_the_mark_of_utf7_is_still_utf8(tmp_path):
    content = "+/v8 +AOk- " + CLEAN
    assert whole_text(text(write(tmp_path / "a.txt", content))) == content


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
@pytest.mark.parametrize("content", ["déjà vu\n" * 50, "plain é\n" * 50])
def test_an_unmarked_encoding_is_refused_until_it_is_named(tmp_path, encoding, content):
    file = write(tmp_path / "a.txt", content.encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        text(file)
    assert whole_text(text(file, encoding=encoding)) == content


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "", {}, "is empty"),
        ("a.txt", "\ufeff \r\n", {}, "is empty"),
        ("a.txt", "short", {}, "too short for data.context=64"),
        ("a.txt", "ascii".encode("utf-16-le"), {}, "data.encoding=utf-16-le"),
        ("a.txt", CLEAN.encode("utf-16")[:-1], {}, "cut short"),
        ("a.csv", "text\nfine\npadded\0\n", {}, "NUL character"),
        ("a.json", "[{}]".encode("utf-16-le"), {}, "data.encoding=utf-16-le"),
        ("a.txt", CLEAN, {"encoding": "klingon"}, "not a text encoding"),
        ("a.txt", CLEAN, {"context": 0}, "data.context=0"),
        ("a.txt", CLEAN, {"stride": "wide"}, "data.stride=wide"),
        ("a.txt", CLEAN, {"val_fraction": 10}, "data.val_fraction=10"),
        ("a.txt", CLEAN, {"val_path": "nowhere.txt"}, "data.val_path=nowhere.txt matches no file"),
        ("a.jsonl", '\n{"text": "cut', {}, "Line 2 of .* is not JSON"),
        ("a.jsonl", '{"body": "x"}', {}, "only 'body'. Set data.field"),
        ("a.jsonl", '{"text": null}', {}, "null in 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "surrogate"),
        ("a.json", '[\n{"text": "x"},\n{"text": }]', {}, r"Record 2 \(line 3\) of .* is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_mistake_is_refused_by_name(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        text(write(tmp_path / name, content), **options)


def test_a_path_without_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="matches no file"):
        text(tmp_path / "missing" / "*.txt")
    with pytest.raises(InputError, match=r"has no \.txt"):
        text(tmp_path)


@pytest.mark.parametrize("stride", [None, 1, 5])
def test_windows_predict_the_next_character_and_validation_covers_the_end_once(tmp_path, stride):
    data = text(write(tmp_path / "a.txt", CLEAN), context=16, stride=stride)
    decode, cut = data.info["tokenizer"].decode, int(0.9 * len(CLEAN))
    starts = range(0, cut - 16, stride or 16)
    assert [(decode(x), decode(y)) for x, y in data.train] == [
        (CLEAN[at : at + 16], CLEAN[at + 1 : at + 17]) for at in starts
    ]
    _, targets = data.collate(data.val.__getitems__(range(len(data.val))))
    assert decode(targets[targets != -100]) == CLEAN[cut + 1 :]
    assert torch.equal(data.collate(list(data.val))[1], targets)


def test_one_changed_character_changes_the_fingerprint(tmp_path):
    changed = text(write(tmp_path / "b.txt", CLEAN.replace("Line 7", "Line 8")))
    assert changed.train.fingerprint != text(write(tmp_path / "a.txt", CLEAN)).train.fingerprint


def test_a_saved_tokenizer_keeps_its_ids_and_gains_new_characters_at_the_end(tmp_path):
    saved = text(write(tmp_path / "a.txt", "bd" * 100)).info["tokenizer"].to_json()
    data = text(write(tmp_path / "b.txt", "acd" * 100), tokenizer_json=saved)
    assert data.info["tokenizer"].encode("\nbdac") == [0, 1, 2, 3, 4]
    assert whole_text(data) == "acd" * 100 + "\n"


def test_more_characters_than_a_byte_can_number(tmp_path):
    content = "".join(map(chr, range(0x4E00, 0x5000))) + "\n"
    assert whole_text(text(write(tmp_path / "a.txt", content))) == content


def test_the_default_text_does_not_repeat_its_validation_passages():
    data = text()
    decode = data.info["tokenizer"].decode
    seen, passages = decode(data.train.tokens), decode(data.val.tokens).split("\n\n")
    assert len(seen) > 200_000
    assert [passage for passage in passages if len(passage) > 200 and passage in seen] == []


def test_memory_grows_by_a_byte_a_character_even_without_line_ends(tmp_path):
    def peak(megabytes):
        file = write(tmp_path / "a.txt", "ACGT" * 250_000 * megabytes)
        tracemalloc.start()
        try:
            assert text(file).train.fingerprint
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(9) - peak(1) < 1.05 * 8e6


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=7)
    return sink.getvalue().to_pybytes()


PACKED = {
    "a.txt.gz": gzip.compress(CLEAN.encode()),
    "b.JSONL.GZ": gzip.compress(RECORDS.replace("\n", "\r\n").encode("utf-16")),
    "c.json.xz": lzma.compress(RECORDS.encode()),
    "d.txt.bz2": bz2.compress(CLEAN.encode("utf-8-sig")),
    "e.parquet": parquet(id=range(40), text=LINES),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_compressed_or_parquet_file_gives_the_clean_text(tmp_path, name):
    assert whole_text(text(write(tmp_path / name, PACKED[name]))) == CLEAN
    assert whole_text(text(tmp_path)) == CLEAN


def test_a_folder_is_not_read_twice_for_its_archives(tmp_path):
    write(tmp_path / "a.txt.gz", PACKED["a.txt.gz"])
    write(tmp_path / "a.txt", CLEAN)
    assert whole_text(text(tmp_path)) == CLEAN


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("packed.txt", gzip.compress(CLEAN.encode("utf-16"))),
        ("unpacked.jsonl.gz", RECORDS),
        ("table.txt", PACKED["e.parquet"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_file_under_a_wrong_suffix_is_read_only_for_a_run_that_began_on_it(tmp_path, name, content):
    file = write(tmp_path / name, content)
    assert whole_text(text(file, as_before=True)) == CLEAN
    with pytest.raises(InputError, match=name):
        text(file)


CHAT = [{"role": "user", "content": "Hello"}]
UNREADABLE = {
    "cut.txt.gz": (PACKED["a.txt.gz"][:-30], "text", "cut short"),
    "unpacked by a browser.jsonl.gz": (RECORDS, "text", "rename it to unpacked by a browser.jsonl"),
    "unnamed.txt": (gzip.compress(CLEAN.encode()), "text", "Unpack it"),
    "cut.parquet": (PACKED["e.parquet"][:-30], "text", "as Parquet"),
    "columns.parquet": (parquet(body=LINES), "text", "only 'body'. Set data.field"),
    "null.parquet": (parquet(text=["a", None]), "text", "Row 2 of .* has null"),
    "chat.parquet": (parquet(messages=[CHAT]), "messages", "a conversation.*apply_chat_template"),
    "chat.jsonl": (json.dumps({"messages": CHAT}), "messages", "a conversation.*apply_chat_template"),
    "a.zip": (b"PK\x03\x04\x14\x00\xff", "text", "Unpack it"),
    "a.tar.gz": (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "text", "Unpack it"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_holds_no_text_is_refused_with_the_cure(tmp_path, name):
    content, field, message = UNREADABLE[name]
    with pytest.raises(InputError, match=message):
        text(write(tmp_path / name, content), field=field)
