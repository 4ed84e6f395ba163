"""Ranks share the checksums of a resume."""

import hashlib
import json
from pathlib import Path

import pytest

from support import assert_same, record

# Notes the bytes that each rank hashes from a checkpoint's files. To a rank named in `blind`, they look wrong.
SPY = """
import hashlib, os, threading, types, mine
from onward.run import files

class Digest:
    def __init__(self):
        self.real = hashlib.sha256(b"?" if os.path.exists("blind_" + os.environ["RANK"]) else b"")
        self.hexdigest = self.real.hexdigest

    def update(self, chunk):
        self.real.update(chunk)
        if threading.current_thread() is threading.main_thread():
            with open("read_" + os.environ["RANK"], "a") as notes:
                print(len(chunk), file=notes)

files.hashlib = types.SimpleNamespace(sha256=Digest)
data = mine.data
"""
WORDS = ["data._target_=spy.data", "model.width=128", "batch_size=8", "duration=6"]
PAUSE = "hooks.trouble.at={step5:TERM}"
FSDP = ["strategy=fsdp", "memory.blocks=blocks.*"]


@pytest.fixture(autouse=True)
def _spy(project):
    (project / "spy.py").write_text(SPY)


@pytest.mark.parametrize("strategy", [[], pytest.param(FSDP, marks=pytest.mark.slow)])
def test_four_ranks_read_each_byte_once_and_the_busiest_a_quarter(project, strategy):
    project.ranks(4, "run", *WORDS, PAUSE, *strategy, code=143)
    folder = Path("run/checkpoints/step_00000005")
    listed = json.loads((folder / "manifest.json").read_text())["files"]
    for name, entry in listed.items():  # all that release 1 looks at
        content = (folder / name).read_bytes()
        assert (entry["bytes"], entry["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    project.ranks(4, "run", *WORDS, PAUSE, *strategy)
    read = [sum(map(int, Path(f"read_{rank}").read_text().split())) for rank in range(4)]
    assert sum(read) == sum(entry["bytes"] for entry in listed.values())
    assert max(read) < 0.27 * sum(read)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], FSDP])
def test_damage_in_any_ranks_share_falls_back_but_a_ranks_own_trouble_does_not(project, strategy):
    words = [*WORDS, *strategy, "checkpoint={every:1,keep_last:5}"]
    project.ranks(2, "unbroken", *words)
    project.ranks(2, "run", *words, PAUSE, code=143)
    Path("blind_1").touch()
    assert "Rank 1 could not read" in "".join(
        each.err for each in project.ranks(2, "run", *words, PAUSE, code=1)
    )
    assert record("run")["attempts"][-1]["transient"] and not list(Path("run/checkpoints").glob("damaged*"))
    Path("blind_1").unlink()

    # Neighbouring parts of a file, and the shards of two ranks, are in different shares.
    for step, rank in [(5, 1), (4, 0)]:
        folder = Path(f"run/checkpoints/step_{step:08d}")
        name = f"state.rank{rank if strategy else 0}.safetensors"
        entry = json.loads((folder / "manifest.json").read_text())["files"][name]
        content = bytearray((folder / name).read_bytes())
        content[rank * entry.get("part_bytes", 0) + 100] ^= 1
        (folder / name).write_bytes(content)
    first, second = project.ranks(2, "run", *words, PAUSE)
    assert first.err.count("does not match its checksum") == 2 and not second.text
    assert record("run")["attempts"][-1]["start_step"] == 3
    assert_same("run", "unbroken")
