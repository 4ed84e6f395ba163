"""Every shipped preset, shrunk, trains the same bits through each launcher as in the foreground."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import ROOT, assert_same, record
from support.chats import save_chat_model, turns, write_chats
from support.pretrained import TEXTS, save_tiny_gpt2

PRESETS = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
PRESETS.remove("lightning")  # it has no model or data, and is in recipes/lightning/
SHORT = ["duration=2", "batch_size=4", "eval.batches=1", "device=cpu", "mlflow.live=false"]
slow = pytest.mark.slow


def text():
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    return ["data.path=a.txt", "data.context=8", "model={layers:1,heads:2,width:8}", "task.sample_tokens=2"]


def documents():
    pytest.importorskip("transformers", reason="needs the hf extra")
    Path("notes.txt").write_text("\n\n".join(TEXTS))
    name = save_tiny_gpt2("tiny")
    return ["data.path=notes.txt", "data.context=16", f"model.name={name}", "task.sample_tokens=2"]


def corpus():
    pytest.importorskip("transformers", reason="needs the hf extra")
    Path("notes.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in TEXTS))
    source = ["data.sources.notes.path=notes.jsonl", f"data.tokenizer={save_tiny_gpt2('tiny')}"]
    small = ["data.context=8", "model={layers:1,heads:2,width:8}", "task.sample_tokens=2"]
    return [*source, *small, "data.cache=cache", "data.val_fraction=0.3"]


def chat():
    pytest.importorskip("transformers", reason="needs the hf extra")
    write_chats(Path("chats.jsonl"), [turns(f"q{n}", "yes") for n in range(40)])
    name = save_chat_model(Path("tiny"))
    return ["data.path=chats.jsonl", "data.context=32", f"model.name={name}", "task.sample_tokens=2"]


def preferences():
    words = chat()
    write_chats(
        Path("chats.jsonl"), [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(40)]
    )
    return words


def questions():
    return [*chat(), "task.reward=exact_match", "task.group=2", "task.tokens=2"]


def labelled_text():
    pytest.importorskip("transformers", reason="needs the hf extra")
    Path("a.csv").write_text(
        "text,label\n" + "".join(f"{text} {n},{n % 2}\n" for n, text in enumerate(TEXTS))
    )
    return ["data.path=a.csv", f"model.name={save_tiny_gpt2('tiny')}"]


def idx():
    Path("digits").mkdir()
    pixels = np.random.default_rng(0).bytes(12 * 8 * 8)
    for part in ("train", "t10k"):
        Path(f"digits/{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 12, 8, 8) + pixels)
        Path(f"digits/{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 12) + b"\0\1\2" * 4)
    return ["data.path=digits"]


@pytest.fixture
def train(preset):
    """The command for the preset, on small files of the kind of data that it chooses."""
    defaults = yaml.safe_load((ROOT / f"conf/experiment/{preset}.yaml").read_text())["defaults"]
    kind = next(entry["override /data"] for entry in defaults if "override /data" in entry)
    return ["train", f"experiment={preset}", *SHORT, *globals()[kind]()]


def assert_trained_alike(run, foreground):
    assert record(run)["status"] == "finished"
    assert record(run)["step"] == 2
    assert_same(run, foreground)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", [name if name == "finetune_lm" else pytest.param(name, marks=slow) for name in PRESETS]
)
@pytest.mark.exhaustive
def test_as_a_sweep(project, train):
    foreground = project.start(*train, "lr=2e-4", "run.dir=foreground")
    launched = project.onward(*train, "-m", "lr=2e-4", "run.dir=sweep")
    foreground.wait()
    assert "build before the launch" not in launched.text
    assert_trained_alike("sweep/run_0", "foreground")


@slow
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.exhaustive
def test_on_two_ranks(project, train):
    foreground = project.start_ranks(2, *train, "run.dir=foreground")
    launched = project.onward(*train, "launcher.ranks=2", "run.dir=run")
    for rank in foreground:
        rank.wait()
    assert "build before the launch" not in launched.text
    assert record("run")["attempts"][0]["ranks"] == 2
    assert_trained_alike("run", "foreground")


@slow
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.exhaustive
def test_on_slurm(project, train, slurm):
    foreground = project.start(*train, "run.dir=foreground")
    launched = project.onward(*train, "launcher=slurm", "launcher.wait=true", "run.dir=run")
    foreground.wait()
    assert "build before the launch" not in launched.text
    assert record("run")["attempts"][0]["slurm_job"] is not None
    assert_trained_alike("run", "foreground")
