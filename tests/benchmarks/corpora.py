"""`data=corpus`: the rate and memory of tokenizing, a warm start, and delivery. `--megabytes` scales them."""

import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from players import table

from onward.recipes import Mixture
from onward.recipes.lm.corpus import corpus

CONTEXT, BATCH = 1024, 32


def words(count, shortest, longest):
    draw = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvk"))
    lengths = draw.integers(shortest, longest, count)
    return list(dict.fromkeys("".join(draw.choice(letters, length)) for length in lengths))


def write_text(file, megabytes, vocabulary):
    """Words by Zipf's law, in documents of log-normal length. Beyond 10 MB the text repeats."""
    draw = np.random.default_rng(1)
    vocabulary = np.array(vocabulary, object)
    lines, size = [], 0
    while size < min(megabytes, 10) * 1e6:
        ranks = len(vocabulary) ** draw.random(1 + int(draw.lognormal(5.5, 1)))
        lines.append(json.dumps({"text": " ".join(vocabulary[ranks.astype(int) - 1])}) + "\n")
        size += len(lines[-1])
    with open(file, "w") as stream:
        for _ in range(max(1, round(megabytes / 10))):
            stream.writelines(lines)
    return {"path": str(file)}


def corpus_rate(scratch, options):
    import tokenizers

    source = write_text(Path(scratch, "a.jsonl"), options.megabytes / 5, words(50_000, 2, 10))
    texts = [json.loads(line)["text"] for line in Path(source["path"]).read_text().splitlines()]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:2000], 16_000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(file := f"{scratch}/bpe.json")

    def bare(method):
        encode = getattr(tokenizers.Tokenizer.from_file(file), method)
        for start in range(0, len(texts), 1000):
            encode(texts[start : start + 1000])

    contenders = {
        "tokenizers' encode_batch": lambda: bare("encode_batch"),
        "tokenizers' encode_batch_fast": lambda: bare("encode_batch_fast"),
        "Onward, from file to packs": lambda: corpus(
            {"a": source}, file, cache=tempfile.mkdtemp(dir=scratch)
        ),
    }
    megabytes = sum(map(len, texts)) / 1e6
    rates = in_turns(contenders, min(3, options.rounds), megabytes)
    table(f"Tokenizing {megabytes:.0f} MB with byte-level BPE, in MB a second", rates, "")


def in_turns(contenders, rounds, amount):
    """Each contender's rates: `amount` over its time."""
    rates = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, work in contenders.items():
            start = time.perf_counter()
            work()
            rates[label].append(amount / (time.perf_counter() - start))
    return rates


def whole_words(scratch):
    """A tokenizer and words for which a gigabyte takes little time."""
    import tokenizers

    vocabulary = words(5000, 10, 20)
    ids = {word: index for index, word in enumerate(["<|endoftext|>", *vocabulary])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, vocabulary[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(file := f"{scratch}/words.json")
    return file, vocabulary


def corpus_size(scratch, options):
    tokenizer, vocabulary = whole_words(scratch)
    # A child's ru_maxrss starts at its parent's, so the peak is read from /proc.
    script = (
        "import json, sys; from onward.recipes.lm.corpus import corpus; corpus(**json.loads(sys.argv[1])); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks, starts = {}, {}
    for megabytes in (options.megabytes, 10 * options.megabytes):
        source = write_text(Path(scratch, f"{megabytes}.jsonl"), megabytes, vocabulary)
        given = {"sources": {"a": source}, "tokenizer": tokenizer, "cache": f"{scratch}/cache"}
        printed = subprocess.check_output([sys.executable, "-c", script, json.dumps(given)])
        peaks[f"{megabytes} MB of text"] = [int(printed) / 1024]
        starts[f"{megabytes} MB of text"] = lambda given=given: corpus(**given).train[0]
    table("Peak memory of a process that tokenizes and packs", peaks, "MB")
    rates = in_turns(starts, options.rounds, 1)
    table(
        "A warm start, to the first sample", {label: [1 / r for r in each] for label, each in rates.items()}
    )


def corpus_delivery(scratch, options):
    from onward.config import fields
    from onward.config.schema import Settings
    from onward.data.batch import Batching
    from onward.data.dataset import Split
    from onward.data.loader import open_loader
    from onward.parallel import ranks
    from onward.parallel.mesh import Mesh

    tokenizer, vocabulary = whole_words(scratch)
    source = write_text(Path(scratch, "a.jsonl"), options.megabytes, vocabulary)
    sources = {name: {**source, "weight": weight} for name, weight in zip("abc", (6, 3, 1), strict=True)}
    settings = fields.fill(Settings, {"batch_size": BATCH})
    mesh = Mesh(ranks.join())
    batches = 200

    def onward(separate):
        data = corpus(sources, tokenizer, CONTEXT, separate=separate, cache=f"{scratch}/cache")
        endless = Mixture(data.train.datasets, (6, 3, 1), length=10**9)
        loader = open_loader(
            Split("train", endless, data.collate), Batching(settings, mesh, pin=False), mesh.ranks
        )
        return lambda: [loader.next(0, 0) and None for _ in range(batches)]

    contenders = {"Onward, three sources": onward(False), "Onward, data.separate=true": onward(True)}
    ids = np.memmap(next(Path(scratch).glob("cache/tokens-*/ids.bin")), np.uint16, "r")

    def slices():
        for _ in range(batches):
            starts = np.random.randint(len(ids) - CONTEXT, size=BATCH)
            rows = np.stack([ids[start : start + CONTEXT + 1] for start in starts])
            torch.from_numpy(rows[:, :-1].astype(np.int64))
            torch.from_numpy(rows[:, 1:].astype(np.int64))

    contenders = {"random slices of a mapped file": slices, **contenders}
    rates = in_turns(contenders, options.rounds, batches * BATCH * CONTEXT / 1e6)
    table(f"One loader's batches of {BATCH} by {CONTEXT}, in millions of tokens a second", rates, "")

    tracemalloc.start()
    billion = Mixture([range(7 * 10**8), range(3 * 10**8)], [1, 1])
    billion.__getitems__(range(10**9 - BATCH, 10**9))
    table(
        "Memory to seek the end of a billion packs",
        {"Onward": [tracemalloc.get_traced_memory()[1] / 1e6]},
        "MB",
    )
    tracemalloc.stop()
