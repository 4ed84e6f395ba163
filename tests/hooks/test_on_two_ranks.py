import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onward.launch.ranks import reserved_port

RECIPES = ["language", "vision", "adversarial"]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hooks")]  # grouped so that the runs are trained once


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    (folder / "fox.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 8)
    command = [sys.executable, str(Path(__file__).with_name("two_ranks.py"))]
    with reserved_port() as port:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        environment = {**os.environ, **meeting, "OMP_NUM_THREADS": "1"}
        ranks = [subprocess.Popen(command, cwd=folder, env={**environment, "RANK": rank}) for rank in "01"]
        try:
            assert [rank.wait() for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    return folder


def numbers(run):
    return {
        (name, record["step"]): value
        for record in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        for name, value in record["metrics"].items()
        if not name.startswith(("speed/", "system/"))
    }


def media(run):
    return {file.relative_to(run): file.read_bytes() for file in run.glob("media/*/*")}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_paused_run_has_the_curves_and_media_of_an_unbroken_one(runs, recipe, strategy):
    paused, unbroken = runs / recipe / strategy / "paused", runs / recipe / strategy / "unbroken"
    assert len(json.loads((paused / "run.json").read_text())["attempts"]) == 2
    assert ("train/loss", 5) in numbers(paused)
    assert numbers(paused) == numbers(unbroken)
    assert media(paused) == media(unbroken)


@pytest.mark.parametrize("recipe", RECIPES)
def test_hooks_see_the_same_model_in_shards_as_in_replicas(runs, recipe):
    ddp, fsdp = (runs / recipe / strategy / "unbroken" for strategy in ("ddp", "fsdp"))
    assert any(name.startswith("grad_norm/") for name, _ in numbers(fsdp))
    assert numbers(fsdp) == pytest.approx(numbers(ddp), rel=1e-7)
    assert media(fsdp) == media(ddp)


def test_each_rank_writes_its_own_profile(runs):
    traces = (runs / "language/fsdp/unbroken/media").glob("profile*.json")
    assert sorted(trace.stem[-6:] for trace in traces) == ["rank_0", "rank_1"]
