import contextlib
import gzip
import json
import os
import pickle
import random
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from onward import InputError
from onward.config.composing import Composer
from onward.launch import launching, wanted
from onward.launch.plan import plan
from onward.recipes.gpt import GPT
from onward.recipes.lm import cache, packing, tokenizing
from onward.recipes.lm.corpus import corpus
from onward.recipes.next_token import NextToken

tokenizers = pytest.importorskip("tokenizers")

END = 0
WORDS = ["<|endoftext|>", "<s>", *(f"w{n}" for n in range(2, 200))]


def save_tokenizer(opens=False):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "w2"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(WORDS[:1])
    if opens:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    backend.save("words.json")


def draw(count, shortest, longest, ids=range(2, 200), seed=0):
    source = random.Random(seed)
    return [tuple(source.choices(ids, k=source.randint(shortest, longest))) for _ in range(count)]


def texts(documents):
    return [" ".join(WORDS[n] for n in document) for document in documents]


def write(name, documents):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(documents)))
    return {"path": name}


def build(sources, **options):
    return corpus(sources, **{"tokenizer": "words.json", "context": 16, "cache": "cache", **options})


def batch_of(data, dataset):
    return data.collate([dataset[index] for index in range(len(dataset))])


def documents_in(data, dataset):
    """Those that are no longer than a row."""
    targets = batch_of(data, dataset)[1]
    text = " ".join(map(str, targets[targets >= 0].tolist()))
    return sorted(tuple(map(int, part.split())) for part in f"{text} ".split(" 0 ")[:-1])


@pytest.fixture(autouse=True)
def _tokenizer(_in_a_scratch_folder):
    save_tokenizer()


@pytest.fixture
def encoded(monkeypatch):
    """The texts that get tokenized, in batches of a few, with a commit after each."""
    seen = []
    encode = tokenizing._encode
    monkeypatch.setattr(tokenizing, "_encode", lambda *given: seen.extend(given[-1]) or encode(*given))
    monkeypatch.setattr(tokenizing, "BATCH", 400)
    monkeypatch.setattr(cache, "COMMIT_SECONDS", 0.0)
    return seen


@pytest.mark.parametrize("opens", [False, True])
def test_each_token_is_a_target_once_and_separate_rows_hold_the_documents_as_they_are(opens, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 1)
    save_tokenizer(opens)
    documents = draw(600, 1, 40)
    source = {"a": write("a.jsonl", documents)}
    wanted = Counter()
    for document in documents:
        ids = [int(opens), *document, END]
        for at in range(0, len(ids) - 1, 16):
            wanted[tuple(ids[:-1][at : at + 16]), tuple(ids[1:][at : at + 16])] += 1
    data = build(source, val_fraction=0, separate=True)
    inputs, targets, positions = batch_of(data, pickle.loads(pickle.dumps(data.train)))
    real = targets >= 0
    cuts = (positions[real] == 0).nonzero()[1:, 0]
    pieces = zip(*(each[real].tensor_split(cuts) for each in (inputs, targets)), strict=True)
    assert Counter((tuple(x.tolist()), tuple(y.tolist())) for x, y in pieces) == wanted
    assert all(each.tolist() == list(range(len(each))) for each in positions[real].tensor_split(cuts))
    assert real.float().mean() > 0.97 and data.val is None

    joined = build(source, val_fraction=0)
    marked, same = batch_of(joined, joined.train)
    inputs[:, 1:][positions[:, 1:] == 0] = int(opens)
    assert torch.equal(same, targets) and torch.equal(marked, inputs)


@pytest.mark.parametrize("rotary", [False, True])
def test_the_loss_of_separate_rows_is_that_of_each_document_alone(rotary):
    documents = draw(30, 1, 9)
    data = build({"a": write("a.jsonl", documents)}, val_fraction=0, separate=True)
    model = GPT(200, 16, layers=2, width=16, rotary=rotary, bigrams=50, init_std=0.5).double()
    inputs, targets, positions = batch_of(data, data.train)
    alone = sum(
        F.cross_entropy(model(torch.tensor([[END, *each]]))[0], torch.tensor([*each, END]), reduction="sum")
        for each in documents
    )
    packed = F.cross_entropy(model(inputs, positions).flatten(0, 1), targets.flatten(), reduction="sum")
    assert packed.item() == pytest.approx(alone.item(), rel=1e-9)
    assert NextToken()(model, (inputs, targets, positions)).total.item() == pytest.approx(
        alone.item(), rel=1e-5
    )


def test_weights_count_tokens_even_where_rows_are_half_empty():
    full = write("a.jsonl", draw(300, 1, 60, range(2, 100)))
    half_empty = write("b.jsonl", draw(300, 8, 8, range(100, 200)))
    data = build({"a": {**full, "weight": 3}, "b": half_empty})
    inputs, targets = data.collate([data.train[index] for index in range(150)])
    counts = (targets >= 0).sum(1)
    assert (counts[inputs[:, 1] >= 100].sum() / counts.sum()).item() == pytest.approx(0.25, abs=0.01)
    assert "75.0% of the mixture" in data.train.describe_repeats(None, None)[0]


def test_documents_are_held_out_whole_and_with_their_copies_unless_there_are_validation_files():
    documents, others, own = draw(150, 5, 12) * 2, draw(20, 5, 12, seed=1), draw(5, 5, 12, seed=2)
    write("b/train.jsonl", others)
    sources = {
        "a": write("a.jsonl", documents),
        "b": {"path": "b", "val_path": write("b/val.jsonl", own)["path"]},
    }
    data = build(sources, val_fraction=0.11)
    a, b, held, named = (documents_in(data, each) for each in (*data.train.datasets, *data.val.values()))
    assert sorted(a + held) == sorted(documents) and len(held) == 34 and not set(a) & set(held)
    assert (b, named) == (sorted(others), sorted(own))
    same = build({"a": write("c.jsonl", documents[:1] * 300)})
    assert len(documents_in(same, same.val["a"])) == 3


def test_text_is_cut_into_paragraphs_lines_or_files():
    Path("a.txt.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfw2\r\nw3\r\n\r\nw4\r\n"))
    cuts = {"paragraph": [(2, 3), (4,)], "line": [(2,), (3,), (4,)], "file": [(2, 3, 4)]}
    for unit, documents in cuts.items():
        data = build({"a": {"path": "*.gz", "document": unit}}, val_fraction=0)
        assert documents_in(data, data.train) == documents


def test_only_other_text_or_another_tokenizer_is_tokenized_again(encoded, monkeypatch):
    source = {"a": write("a.jsonl", draw(50, 3, 9))}
    first = build(source).train.fingerprint
    shutil.copy("a.jsonl", "moved.jsonl")
    assert build({"a": {"path": "moved.jsonl"}}).train.fingerprint == first
    assert build(source, context=8, val_fraction=0.2).train.fingerprint != first
    for file in Path("cache").glob("packs-*/train.bin"):
        os.truncate(file, 10)
    assert build(source).train.fingerprint == first
    assert len(encoded) == 50

    before = os.stat("a.jsonl")
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("w11", "w12"))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(source).train.fingerprint != first
    save_tokenizer(opens=True)
    build(source)
    assert len(encoded) == 150

    monkeypatch.setattr("onward.recipes.text_files.File.unpacked", None)
    monkeypatch.setattr("onward.recipes.lm.tokenizing._blocks", None)
    build(source)  # reads nothing of the source


def test_work_that_is_cut_off_at_every_commit_ends_as_unbroken_work_does(encoded, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 1)
    for number in range(3):
        write(f"a/{number}.jsonl", draw(15, 10, 30, seed=number))
    whole = build({"a": {"path": "a"}}, context=1, cache="whole")
    commit = cache.Writer.commit
    reached = []

    def commit_and_die(writer):
        commit(writer)
        if (place := repr([writer._folder, writer.state.get("place")])) not in reached:
            reached.append(place)
            for file in writer._files.values():
                file.write(b"torn")
            raise KeyboardInterrupt

    monkeypatch.setattr(cache.Writer, "commit", commit_and_die)
    data = None
    while data is None:
        with contextlib.suppress(KeyboardInterrupt):
            data = build({"a": {"path": "a"}}, context=1)
    assert len(reached) > 12
    assert list(data.train) == list(whole.train) and list(data.val["a"]) == list(whole.val["a"])
    assert encoded.count(encoded[0]) == 2


def test_those_who_ask_at_once_tokenize_once_and_a_dead_holder_is_passed(encoded, monkeypatch):
    source = {"a": write("a.jsonl", draw(200, 3, 9))}
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: build(source).train.fingerprint, range(3)))) == 1
    assert len(encoded) == 200
    (entry,) = Path("cache").glob("packs-*")
    (entry / "state.json").unlink()
    monkeypatch.setattr(cache, "ABANDONED_SECONDS", 0.05)
    with filelock.FileLock(entry / "lock"):
        assert len(build(source).train)


def test_a_file_that_changes_while_it_is_read_is_refused(encoded, monkeypatch):
    source = {"a": write("a.jsonl", draw(200, 3, 9))}
    encode = tokenizing._encode
    monkeypatch.setattr(tokenizing, "_encode", lambda *given: os.utime("a.jsonl", (1, 1)) or encode(*given))
    with pytest.raises(InputError, match="changed while it was being read"):
        build(source)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "names no source"),
        ("a.jsonl", {}, "Write data.sources.b.path=a.jsonl"),
        ({"path": "a.jsonl", "wieght": 1}, {}, "Did you mean data.sources.b.weight"),
        ({"path": "a.jsonl", "weight": -1}, {}, "data.sources.b.weight"),
        ({"path": "a.jsonl", "weight": 0}, {}, "Every weight"),
        (
            {"path": "a.jsonl", "field": "body"},
            {},
            "Line 1 of a.jsonl has no field 'body'.*data.sources.b.field",
        ),
        ({"path": "a.jsonl", "document": "page"}, {}, "paragraph, line or file"),
        ({"weight": 1}, {}, "data.sources.b.path is not set"),
        ({"path": "empty.txt"}, {}, "is empty"),
        ({"path": "one.txt"}, {}, "single document"),
        ({"path": "late.jsonl"}, {}, "Line 10 of late.jsonl is not JSON"),
        ({"path": "a.jsonl"}, {"cache": "one.txt/below"}, "Set data.cache"),
    ],
)
def test_mistakes_are_named_with_their_cure(source, options, message):
    write("a.jsonl", draw(9, 3, 9))
    Path("late.jsonl").write_text(Path("a.jsonl").read_text() + "{\n")
    Path("empty.txt").write_text("\n")
    Path("one.txt").write_text("w2\nw3\n")
    with pytest.raises(InputError, match=message):
        build({"b": source}, **options)


JOB = [
    *(
        "experiment=pretrain",
        "data.sources.a.path=a.jsonl",
        "data.sources.b.path=b.jsonl",
        "data.sources.b.weight=3",
    ),
    *("data.tokenizer=words.json", "data.context=16", "data.cache=cache", "duration=8", "batch_size=4"),
    *("micro_batch_size=2", "task.sample_tokens=3", "mlflow.live=false", "device=cpu"),
]


@pytest.fixture
def _sources():
    write("a.jsonl", draw(40, 3, 30))
    write("b.jsonl", draw(20, 3, 9, seed=1))


def test_a_launch_checks_the_sources_and_tokenizes_nothing(_sources):
    launching.check(plan(wanted.sweep(Composer(), JOB), {}))
    with pytest.raises(InputError, match="has no field 'body'"):
        launching.check(plan(wanted.sweep(Composer(), [*JOB, "data.sources.b.field=body"]), {}))
    assert not Path("cache").exists()


def weights(run):
    return load_file(max(Path(run).glob("checkpoints/step_*/model.safetensors")))


def test_a_cooldown_branch_is_the_shorter_run_that_was_never_made(project, _sources):
    shown = project.onward("train", *JOB, "scheduler.warmup=2", "scheduler.decay=3", "run.dir=short").out
    assert (
        "75.0% of the mixture, repeated" in shown and "val/b/loss" in Path("short/metrics.jsonl").read_text()
    )
    trunk = ["duration=12", "scheduler.warmup=2", "scheduler.decay=0", "checkpoint.keep_every=5"]
    assert "Tokenizing" not in project.onward("train", *JOB, *trunk, "run.dir=trunk").out
    project.onward(
        "resume", "trunk", "--fork", "cool", "--checkpoint", "5", "duration=8", "scheduler.decay=3"
    )
    torch.testing.assert_close(weights("cool"), weights("short"), rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_share_a_cold_cache_and_one_rank_carries_on(project, _sources):
    job = [*JOB, "scheduler=constant", "scheduler.warmup=0", "optimizer=sgd", "~optimizer.betas", "lr=0.1"]
    project.onward("train", *job, "duration=3", "launcher.ranks=2", "workers=1", "run.dir=moved")
    project.onward("resume", "moved", "duration=8", "launcher.ranks=1")
    project.onward("train", *job, "run.dir=whole")
    torch.testing.assert_close(weights("moved"), weights("whole"))


@pytest.mark.slow
def test_a_hugging_face_model_trains_from_its_config_alone(project, _sources):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 200, **shape}))
    project.onward(
        "train", *JOB, "model=causal_lm", "model.name=config.json", "data.separate=true", "run.dir=run"
    )
    assert "val/a/loss" in Path("run/metrics.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.exhaustive
def test_long_tokenizing_is_no_hang_and_carries_on_after_a_stop_and_a_kill(project, _sources, ranks):
    write("a.jsonl", draw(300, 3, 30))
    Path("slowly.py").write_text(
        "import os, time\n"
        "from onward.recipes.lm import tokenizing\n"
        "from onward.recipes.lm.corpus import corpus\n"
        "encode = tokenizing._encode\n"
        "tokenizing.BATCH = 1\n"
        "seconds = 0.2 * len(os.sched_getaffinity(0)) * os.path.exists('slow')\n"
        "tokenizing._encode = lambda *given: time.sleep(seconds) or encode(*given)\n"
    )
    Path("slow").touch()

    def until_documents(count):
        deadline = time.monotonic() + 120
        while sum(file.stat().st_size for file in Path("cache").glob("*/documents.bin")) < 12 * count:
            assert started.process.is_alive() and time.monotonic() < deadline, started.wait(None, 1).text
            time.sleep(0.05)

    Path("conf/data/slowly.yaml").write_text("defaults: [corpus, _self_]\n_target_: slowly.corpus\n")
    started = project.start(
        "train", *JOB, "data=slowly", f"launcher.ranks={ranks}", "watchdog=6s", "run.dir=run"
    )
    until_documents(40)
    project.onward("stop", "run")
    started.wait(128 + signal.SIGTERM)
    assert json.loads(Path("run/run.json").read_text())["status"] == "paused"
    started = project.start("resume", "run", "watchdog=10min")
    until_documents(70)
    os.killpg(started.pid, signal.SIGKILL)
    started.wait(None)
    Path("slow").unlink()
    project.onward("resume", "run")
    project.onward("train", *JOB, f"launcher.ranks={ranks}", "data.cache=other", "run.dir=whole")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
