"""The environment that NCCL and flash-attn find."""

import json
import os

import pytest

from support.training import Calls, fit

NAMES = ["NCCL_ALGO", "FLASH_ATTENTION_DETERMINISTIC", "TORCH_NCCL_RETHROW_CUDA_ERRORS"]


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("deterministic", "exported", "expected"),
    [(True, None, ["Ring", "1"]), (True, "Tree", ["Tree", "1"]), (False, None, [None, None])],
)
def test_a_script_trains_with_pinned_libraries_and_gets_its_environment_back(
    monkeypatch, deterministic, exported, expected
):
    if exported:
        monkeypatch.setenv("NCCL_ALGO", exported)
    seen = []
    looking = Calls(after_step=lambda _: seen.extend(map(os.environ.get, NAMES[:2])))
    fit("run", hooks=[looking], duration=1, deterministic=deterministic)
    assert seen == expected
    assert [os.environ.get(name) for name in NAMES] == [exported, None, None]


@pytest.mark.parametrize(
    ("handling", "rethrow"),
    [(None, "0"), pytest.param("1", None, marks=pytest.mark.slow)],  # torchrun sets 1
)
def test_a_rank_has_them_before_the_users_code_can_call_a_collective(project, handling, rethrow):
    (project / "more.py").write_text(
        f"""
import json, os, pathlib, mine

def data(**arguments):
    pathlib.Path(os.environ["RANK"] + ".json").write_text(json.dumps([os.environ.get(name) for name in {NAMES}]))
    return mine.data(**arguments)
"""
    )
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling} if handling else {}
    words = ("train", "experiment=tiny", "run.dir=run", "data._target_=more.data", "duration=1")
    for rank in project.start_ranks(2, *words, env=variables):
        rank.wait(0)
    assert json.loads((project / "1.json").read_text()) == ["Ring", "1", rethrow]
