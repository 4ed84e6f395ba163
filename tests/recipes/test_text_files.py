"""One result however the data was saved, and the tokenizer's own ids for it."""

import csv
import gzip
import hashlib
import json
import random
import threading
import tracemalloc
import unicodedata
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow
import pytest
from pyarrow import feather, ipc, parquet

from onward import InputError
from onward.recipes import text_files
from onward.recipes.documents import documents
from onward.recipes.files import Found, open_sets
from onward.recipes.lm import tokenizing
from onward.recipes.lm.corpus import corpus
from onward.recipes.text import text
from onward.recipes.text_files import RECORDS, TextFiles

tokenizers = pytest.importorskip("tokenizers")

END = "<|endoftext|>"
PARTS = [
    *["word", "The", "007", "NA", "1.0", "null", '"', ",", ";", "\\", "]", END, "<s>", "<|end"],
    *[
        "cafe\u0301",
        "café",
        "\u09b9\u09df",
        "\u095b",
        "\u0631\u0628\u0651\u064e",
        "\u2126",
        "\u1112\u1161",
        "漢字",
    ],
    *[
        "👩\u200d💻",
        " ",
        " ",
        " ",
        "    ",
        "\t",
        "\n",
        "\n\n",
        "\r",
        "\r\n",
        "\xa0",
        "\u2028",
        "\x85",
        "\ufeff",
        "\x1a",
    ],
]


def draw(count, most=12, seed=0):
    source = random.Random(seed)
    drawn = ("".join(source.choices(PARTS, k=source.randint(1, most))) for _ in range(count))
    return [each for each in drawn if each.strip()]


def train_tokenizer(kind="bytes"):
    """As GPT-2's, or as Llama 2's, which marks the start of a text and merges across words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=[END, "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(draw(300, seed=1), trainer)
    backend.save("tokenizer.json")
    return backend


def records(path):
    return TextFiles("data.path", path, Found("data.path", path, RECORDS).whole(), None).records()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(name, rows, encoding="utf-8", **dialect):
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(rows)
    if file.suffix in (".csv", ".tsv"):
        with file.open("w", encoding=encoding, newline="") as stream:
            writer = csv.DictWriter(stream, list(rows[0]), **dialect)
            writer.writeheader()
            writer.writerows(rows)
    elif file.suffix == ".parquet":
        parquet.write_table(table, file)
    elif name == "feather.arrow":
        feather.write_feather(table, name)
    elif file.suffix == ".arrow":
        with ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table)
    else:
        content = lines(rows) if file.suffix == ".jsonl" else json.dumps(rows, **dialect)
        file.write_text(content, encoding, newline="\r\n")
    return name


def trained_on(dataset, collate):
    """Each document's text, in any order."""
    targets = collate([dataset[index] for index in range(len(dataset))])[1]
    backend = tokenizers.Tokenizer.from_file("tokenizer.json")
    return sorted(backend.decode(targets[targets >= 0].tolist(), skip_special_tokens=False).split(END)[:-1])


def corpus_of(path, **source):
    data = corpus({"a": {"path": path, **source}}, "tokenizer.json", 256, val_fraction=0, cache="cache")
    sets = (data.train.datasets[0], (data.val or {}).get("a"), (data.test or {}).get("a"))
    return [trained_on(each, data.collate) if each else [] for each in sets]


@pytest.fixture(autouse=True)
def _tokenizer(_in_a_scratch_folder):
    train_tokenizer()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jsonl", {"encoding": "utf-8-sig"}),
        ("a.json", {}),
        ("a.json", {"indent": 2, "encoding": "utf-16"}),
        ("a.csv", {}),
        ("a.csv", {"delimiter": ";", "encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL}),
        ("a.tsv", {"delimiter": "\t", "encoding": "utf-16"}),
        ("a.parquet", {}),
        ("stream.arrow", {}),
        ("feather.arrow", {}),
    ],
)
def test_every_format_gives_the_records_as_they_were_written(monkeypatch, name, options):
    monkeypatch.setattr(text_files, "PIECE", 7)
    rows = [{"text": each, "id": f"{number:03}"} for number, each in enumerate([*PARTS, "", *draw(100)])]
    assert [record for record, _ in records(save(name, rows, **options))] == rows
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    assert [record for record, _ in records(f"{name}.gz")] == rows


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_ids_are_the_tokenizers_own_also_where_a_document_is_tokenized_in_parts(monkeypatch, kind, name):
    monkeypatch.setattr(tokenizing, "LONG", 128)
    monkeypatch.setattr(tokenizing, "MARGIN", 64)
    backend = train_tokenizer(kind)
    texts = [f"a{each}a" if END in each else each for each in [*draw(200), *draw(20, most=600), "漢字" * 400]]
    save(name, [{"text": each} for each in texts])
    expected = [[*backend.encode(each).ids[kind == "pieces" :], 0] for each in texts]
    data = documents(name, "tokenizer.json", context=4096, val_fraction=0)
    assert [ids[1:].tolist() for ids in data.train] == expected
    data = corpus({"a": {"path": name}}, "tokenizer.json", 4096, val_fraction=0, separate=True, cache="cache")
    _, targets, positions = data.collate([data.train[index] for index in range(len(data.train))])
    pieces = targets[targets >= 0].tensor_split((positions[targets >= 0] == 0).nonzero()[1:, 0])
    assert sorted(each.tolist() for each in pieces) == sorted(expected)
    data = text(name, val_fraction=0)
    assert data.info["tokenizer"].decode(data.train.tokens) == "\n".join(texts) + "\n"


def test_weights_that_know_only_composed_accents_are_given_those():
    composed = "café\nnaïve\n" * 20
    Path("a.txt").write_text(composed)
    save("b.jsonl", [{"text": unicodedata.normalize("NFD", "café\r\nnaïve")}] * 20)
    first = text("a.txt")
    again = text("b.jsonl", tokenizer_json=first.info["tokenizer"].to_json())
    assert again.train.fingerprint == first.train.fingerprint


def test_a_repository_is_read_by_the_file_and_loses_no_character():
    files = {
        "train.py": "\nclass A:\n    x = 1  \n\n\n    y = 2\n",
        "test/a.c": "\tint a;\n\n",
        "Makefile": "a:\n\tb",
    }
    for name, content in files.items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_text(content, "utf-8-sig", newline="\r\n")
    Path("code/package.json").write_text("{}")
    assert corpus_of("code") == [sorted(files.values()), [], []]
    data = documents("code", "tokenizer.json", val_fraction=0)
    assert trained_on(data.train, data.collate) == sorted(files.values())


def test_a_csv_that_was_typed_by_hand_gives_its_cells():
    Path("a.csv").write_text('id, text\n1, "a, b"\n  \n2, c\n')
    assert corpus_of("a.csv")[0] == ["a, b", "c"]


def test_a_single_source_file_is_cut_between_its_blocks_only_to_hold_some_out(monkeypatch):
    blocks = ["import a\n\n\n", "def f():\n    b = 1\n\n", "    return b\n"]
    Path("a.py").write_text("".join(blocks))
    data = corpus({"a": {"path": "a.py"}}, "tokenizer.json", 256, cache="cache")
    assert sorted(trained_on(data.train, data.collate) + trained_on(data.val["a"], data.collate)) == sorted(
        blocks
    )
    monkeypatch.setattr(text_files, "PIECE", 7)
    assert corpus_of("a.py")[0] == ["".join(blocks)]


def test_a_plain_document_keeps_its_indentation():
    Path("a.txt").write_text(" \n    one\n  two \n \n\t\n\n\tthree\n")
    assert corpus_of("a.txt")[0] == ["\tthree", "    one\n  two "]
    assert corpus_of("a.txt", document="line")[0] == ["\tthree", "    one", "  two "]


def test_a_folders_splits_are_held_out_and_its_notes_are_not_read():
    for name in ("train.csv", "extra.json", "validation.jsonl", "test.parquet"):
        save(f"data/{name}", [{"text": name * 9}])
    save("data/sizes.csv", [{"file": "train.csv"}])
    Path("data/README.txt").write_text("About the data")
    Path("data/prepare.py").write_text("pass\n" * 1000)
    val = ["validation.jsonl" * 9]
    assert corpus_of("data") == [["extra.json" * 9, "train.csv" * 9], val, ["test.parquet" * 9]]
    assert corpus_of("data", split="validation") == [val, [], []]
    assert corpus_of("data", val_path="data/extra.json")[:2] == [["train.csv" * 9], ["extra.json" * 9]]
    data = documents("data", "tokenizer.json")
    assert trained_on(data.val, data.collate) == val and len(data.train) == 2 and len(data.test) == 1
    data = text("data", context=8)
    assert data.info["tokenizer"].decode(data.val.tokens) == f"{val[0]}\n"
    with pytest.raises(InputError, match=r"no tarin split.*data\.sources\.a\.split"):
        corpus_of("data", split="tarin")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text\n"a\nb"\nHello, world\n', "Line 4 of a.csv .*2 cells"),
        ("a.csv", 'id,text\n1,a\n2,"cut\n', "Line 3 of a.csv is not a row"),
        ("a.csv", "text,text\na,b\n", "twice"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', r"Record 2 \(line 2\) of a.json is not JSON"),
        ("a.json", '[{"text": "a"}, "b"]', "Record 2 .* is not an object"),
        ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]\n', "goes on after its array"),
    ],
)
def test_a_broken_record_is_refused_by_its_place(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        list(records(name))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_a_record_beyond_the_limit_is_refused_by_its_place_and_is_not_held(monkeypatch, name):
    monkeypatch.setattr(text_files, "LONGEST", 1000)
    save(name, [{"text": "a" * 900}, {"text": "b" * 900}, {"text": "word " * 2_000_000}])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"(Line [34]|Row 3|Record 3) .*of {name} .*limit of 1,000"):
            list(records(name))
        assert name.endswith(("parquet", "arrow")) or tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["part-1.json", "train.csv"])
def test_a_shard_that_starts_wrong_is_not_taken_for_notes(name):
    save("data/part-0.json", [{"text": "a"}])
    Path("data", name).write_text('[{"text": "cut\na,b')
    with pytest.raises(InputError, match=name):
        list(records("data"))


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `hub/me` as a dataset."""

    def do_GET(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api").split("/")
        folder = Path("hub", *parts[2:4])
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        commit = "c" * 40
        if parts[4:5] == ["resolve"]:
            body = folder.joinpath(*parts[6:]).read_bytes()
        elif parts[4:5] == ["tree"]:
            files = {name: (folder / name).read_bytes() for name in names}
            listed = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            about = {
                "id": "/".join(parts[2:4]),
                "sha": commit,
                "siblings": [{"rfilename": each} for each in names],
            }
            body = json.dumps(about).encode()
        self.send_response(200 if names else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # The library has read HF_ENDPOINT at its import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("downloads").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield constants
        server.shutdown()


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train_sft, path: main/a-*}
  - {split: train_gen, path: [main/b.csv]}
- config_name: other
  data_dir: other
---
"""


def test_a_dataset_on_the_hub_is_read_by_its_splits_and_then_from_the_cache(hub, monkeypatch):
    for name in ("data/train-00000-of-00001.parquet", "data/validation.jsonl", "data/test.csv"):
        save(f"hub/me/plain/{name}", [{"text": Path(name).stem[:4]}])
    assert corpus_of("hf://me/plain") == [["trai"], ["vali"], ["test"]]
    assert corpus_of("hf://datasets/me/plain@main", split="test") == [["test"], [], []]
    assert corpus_of("hf://datasets/me/plain/data/*.csv") == [["test"], [], []]
    with pytest.raises(InputError, match="hf://me/absent cannot be fetched"):
        open_sets("hf://me/absent")
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert corpus_of("hf://me/plain") == [["trai"], ["vali"], ["test"]]


def test_a_card_decides_the_subsets_and_splits_and_only_those_asked_for_are_fetched(hub, monkeypatch):
    for name in (
        "main/a-0.parquet",
        "main/a-1.parquet",
        "main/b.csv",
        "other/train.jsonl",
        "other/dev.jsonl",
    ):
        save(f"hub/me/card/{name}", [{"text": Path(name).stem}])
    Path("hub/me/card/README.md").write_text(CARD)
    with pytest.raises(InputError, match="subsets main, other"):
        open_sets("hf://me/card")
    with pytest.raises(InputError, match=r"only train_sft, train_gen\. Set data\.split"):
        open_sets("hf://me/card/main")
    assert corpus_of("hf://me/card/main", split="train_sft")[0] == ["a-0", "a-1"]
    assert not list(Path("downloads").rglob("b.csv"))
    assert corpus_of("hf://me/card/other") == [["train"], ["dev"], []]
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert corpus_of("hf://me/card/main", split="train_sft")[0] == ["a-0", "a-1"]
