"""The manual's examples run, and its reference and links are true."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import ROOT, chats, curves, record, weights
from support.commands import Project
from support.manual import blocks, save_if_named
from support.pretrained import TEXTS, save_tiny_gpt2

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tutorial needs SLURM, and the figures' commands take hours.
HOW_TO = [each for each in PAGES[1:] if blocks(each, "bash") and each.stem not in ("tutorial", "performance")]


def test_the_reference_is_what_the_source_says():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "run `make reference`"


def test_troubleshooting_quotes_real_messages():
    sources = "".join(path.read_text() for top in ("src", "launchers") for path in (ROOT / top).rglob("*.py"))
    quoted = re.findall(r"(?m)^\| `([^`]*)`.* \| .* \|$", (ROOT / "docs/troubleshooting.md").read_text())
    assert len(quoted) > 20
    assert [each for each in quoted if each not in sources] == ["Stale file handle"]  # the system's own


def test_the_architecture_names_real_files_and_every_folder():
    named = set(re.findall(r"`([\w/]+/(?:\w+\.py)?)`", (ROOT / "docs/architecture.md").read_text()))
    package = ROOT / "src/onward"
    assert [each for each in named if not ((package / each).exists() or (ROOT / each).exists())] == []
    assert {f"{each.parent.name}/" for each in package.glob("*/__init__.py")} <= named


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], (
                anchor
            )


def test_the_readmes_own_model_learns(project):
    (project / "mine.py").write_text(blocks("README.md", "python")[0])
    setup, train, _ = blocks("README.md", "bash")[-1].splitlines()
    subprocess.run(["bash", "-c", setup], check=True)
    project.onward(*shlex.split(train)[1:], "mlflow.live=false")
    assert record(project / "runs/mine/run_0")["best"]["value"] < 0.02


def test_the_script_learns():
    script = {}
    exec(blocks("docs/your-own.md", "python")[0].replace("run=", "mlflow={'live': False}, run="), script)
    inputs, labels = script["data"].val.tensors
    best = weights("out", "best")
    logits = inputs @ best["weight"].T + best["bias"]
    assert (logits.argmax(1) == labels).float().mean() > 0.9


def test_the_config_examples_train(project):
    for page in ("configuration", "optimizers"):
        for text in blocks(f"docs/{page}.md", "yaml"):
            save_if_named(text)
    short = ["duration=10", "log.every=1", "eval.batches=1", "mlflow.live=false", "batch_size=2"]
    project.onward("train", "experiment=wide", "run.dir=wide", "task.sample_tokens=0", *short)
    assert weights(project / "wide")["embedding.weight"].size(1) == 256
    project.onward(
        "train", "experiment=parts", "model.tied=false", "run.dir=parts", "task.sample_tokens=0", *short
    )
    trains = [rate > 0 for rate in curves(project / "parts")["lr/body"].values()]
    assert trains == [False, *[True] * 7, False, False]
    project.train("other", *shlex.split(blocks("docs/optimizers.md", "bash")[0].splitlines()[-1])[2:])
    assert max(curves(project / "other")["lr/default"].values()) == pytest.approx(0.01, rel=0.1)


def lay_out_what_the_pages_name(page):
    for folder in (
        "pets/cat",
        "pets/dog",
        "held_out/cat",
        "photos",
        "books",
        "web",
        "code",
        "conf/experiment",
    ):
        Path(folder).mkdir(parents=True)
    for folder in ("pets/cat", "pets/dog", "held_out/cat", "photos"):
        for number in range(3):
            Image.new("RGB", (8, 8), (number, len(folder), ord(folder[-1]))).save(f"{folder}/{number}.png")
    for name in ("a", "b"):
        Path(f"books/{name}.txt").write_text(f"The end of {name}.\n\n" * 300)
    Path("reviews.csv").write_text("stars,review\n" + "5,The end of it.\n" * 300)
    for name in ("train.bin", "val.bin"):
        np.arange(999, dtype="<u2").tofile(name)
    rows = "\n".join(json.dumps({"text": each, "content": each}) for each in TEXTS)
    for name in ("notes.jsonl", "code/a.jsonl"):
        Path(name).write_text(rows)
    if page.stem in ("recipes", "export"):  # a folder of its name stands in for a model on the Hub
        save_tiny_gpt2("distilbert/distilgpt2")
    if page.stem in ("chat", "pretraining", "post-training"):
        import pyarrow

        for folder in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            chats.tiny_model().save_pretrained(folder)
            chats.byte_tokenizer().save_pretrained(folder)
        Path("chats.jsonl").write_text(blocks("docs/chat.md", "text")[0])
        pairs = [{"prompt": str(n), "chosen": "yes", "rejected": "no"} for n in range(8)]
        chats.write_chats(Path("preferences.jsonl"), pairs)
        with pyarrow.CompressedOutputStream("web/a.jsonl.zst", "zstd") as packed:
            packed.write(rows.encode())


def shortened(words):
    """The page's own command, with runs of a few small updates. SLURM's is a dry run."""
    if "launcher=slurm" in words:
        words = [*words, "launcher.dry_run=true"]
    if words[0] == "pipeline":
        return [
            *words,
            "duration=1",
            "batch_size=2",
            "eval.batches=1",
            "task.predict_tokens=1",
            "mlflow.live=false",
        ]
    if words[0] not in ("train", "resume") or "--cfg" in words:
        return words
    words = [
        re.sub(r"^(\d+|(?:duration|scheduler\.\w+|checkpoint\.\w+)=\d+)000$", r"\1", each) for each in words
    ]
    if words[0] == "resume":
        return words
    small = ["duration=1", "batch_size=2", "eval.batches=1", "mlflow.live=false"]
    keys = {each.partition("=")[0] for each in words}
    if "experiment=finetune_lm" in words or "data.tokenizer" in keys or "experiment=mine" in words:
        small += ["data.context=8"]
    if "search.trials" in keys:
        small[0] = "duration=9"
    if not {"task=classify", "task=prices"} & set(words):
        small += ["task.sample_tokens=0"]
    words = [each for each in words if each not in ("batch_size=512", "model.width=768", "model.heads=12")]
    words = ["duration=1" if each in ("duration=3ep", "duration=10ep") else each for each in words]
    return [*words, *(each for each in small if each.partition("=")[0] not in keys)]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", HOW_TO, ids=lambda page: page.stem)
def test_a_how_to_pages_commands_work(page, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    lay_out_what_the_pages_name(page)
    project = Project(tmp_path, tmp_path_factory.mktemp("output"))
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()):
        if save_if_named(text):
            continue
        if language == "python" and page.stem in ("predict", "registry", "export") and "import" in text:
            if page.stem == "registry":
                project.onward("sync")
            subprocess.run([sys.executable, "-c", text], check=True)
        for line in text.replace("\\\n", "").splitlines() if language == "bash" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["onward"]:
                project.onward(*shortened(words[1:]))
            elif words[:1] == ["torchrun"]:
                subprocess.run([*words[:1], "--standalone", *words[1:5], *shortened(words[5:])], check=True)
            else:
                subprocess.run(["bash", "-ec", line], check=True)
