"""A compiled run that moves between nodes, each of which is an empty temporary folder and a C++ compiler."""

import os
import shutil
from pathlib import Path

import pytest

from support import assert_same

pytestmark = pytest.mark.slow

MODEL = """
import torch

def model():
    return torch.nn.Linear(6, 3)
"""
WORDS = ["compile=true", "data.size=24", "data.val=0", "model._target_=small.model"]
# While the file `kill` exists, the rank dies as the linker has only begun on a kernel's library.
COMPILER = """#!/bin/sh
echo "$@" >> "{project}/built"
for word; do
    case $word in *.main.so) [ -e "{project}/kill" ] && : > "$word" && exec kill -9 $PPID; esac
done
exec {real} "$@"
"""
PAUSES = "hooks.trouble.at={step2:KILL,step5:TERM,step7:TERM}"


@pytest.fixture
def node(project):
    """The variables of a new node. Its compiler notes each command in the file `built`."""
    (project / "small.py").write_text(MODEL)
    compiler = project / "bin/g++"
    compiler.parent.mkdir()
    compiler.write_text(COMPILER.format(project=compiler.parents[1], real=shutil.which("g++")))
    compiler.chmod(0o755)

    def new(name):
        (project / name).mkdir(exist_ok=True)
        Path("built").write_text("")
        cache = project / name / "users_own"
        path = f"{compiler.parent}:{os.environ['PATH']}"
        return {"TMPDIR": str(project / name), "TORCHINDUCTOR_CACHE_DIR": str(cache), "PATH": path}

    return new


def built():
    return [line for line in Path("built").read_text().splitlines() if " -o " in line]


def test_a_restart_on_an_empty_node_builds_nothing_and_a_damaged_archive_costs_only_time(project, node):
    Path("kill").touch()
    project.train("linking", *WORDS, code=-9, env=node("first"))
    Path("kill").unlink()
    assert any(not each.stat().st_size for each in Path("first/users_own").glob("*/*.main.so"))

    project.train("run", *WORDS, PAUSES, code=-9, env=node("first"))  # before any checkpoint
    assert built()
    (archive,) = Path("run/compile_cache").iterdir()
    written = archive.stat().st_mtime_ns

    project.train("run", *WORDS, PAUSES, code=143, env=node("second"))
    assert not built() and archive.stat().st_mtime_ns == written
    assert list(Path("second/users_own").glob("*/*.so"))

    content = bytearray(archive.read_bytes())
    content[len(content) // 2] ^= 1
    archive.write_bytes(content)
    assert "cannot be used" in project.train("run", *WORDS, PAUSES, code=143, env=node("first")).err

    assert not project.train("run", *WORDS, PAUSES, env=node("third")).err
    assert not built()
    project.train("unbroken", *WORDS, env=node("first"))
    assert_same("run", "unbroken")
    assert not list(Path("run/checkpoints").rglob("*.zip"))


@pytest.mark.exhaustive
def test_two_ranks_fill_one_empty_cache_together(project, node):
    def train(run, name, *words, code=0):
        words = "train", "experiment=tiny", f"run.dir={run}", *WORDS, *words
        for rank in project.start_ranks(2, *words, env=node(name)):
            rank.wait(code)

    pause = "hooks.trouble.at={step5:TERM}"
    train("unbroken", "first")
    train("run", "first", pause, code=143)
    train("run", "second", pause)
    assert not built()
    assert_same("run", "unbroken")
