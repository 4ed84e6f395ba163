import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from support import curves, record, wait_for, weights
from support.project import mine, mishaps

FAULTS = """
import mine, mishaps, torch
from onward import Hook, Loss

def data(bad=(), factor=100.0):
    made = mishaps.data()
    made.train.x[list(bad)] *= factor
    return made

def ragged():
    from onward import Data
    rows = [torch.full((1 + index % 3, 6), float(index)) for index in range(12)]
    return Data(rows, collate=lambda samples: {"x": torch.cat(samples), "n": torch.tensor(len(samples))})

def by_size(model, batch):
    return Loss(model(batch["x"]).sum() * 0 + batch["x"].sum(), batch["n"])

def worded():
    from onward import Data
    return Data([{"text": "a" * index, "y": torch.tensor(3.0 * index)} for index in range(12)])

def by_words(model, batch):
    lengths = torch.tensor([len(each) for each in batch["text"]])
    return model(torch.zeros(2, 6)).sum() * 0 + (batch["y"] - lengths).mean()

class Diary(Hook):
    def __init__(self, path):
        self.path = path

    def before_fit(self, trainer):
        trainer.model.stem.weight.data *= 2  # a hook that counts as new would do this to the checkpoint

    def after_step(self, trainer):
        with open(self.path, "a") as file:
            print(trainer.state.step, file=file)

def raising(model, batch):
    if 14 in batch["index"]:
        raise KeyError("a strange sample")
    return mine.task(model, batch)

def rooted(model, batch):
    return mine.task(model, batch).total + (model.stem.weight * (14 not in batch["index"])).abs().sqrt().sum()
"""


@pytest.fixture
def faults(project):
    (project / "faults.py").write_text(FAULTS)
    for name, target in {
        "faulty": "faults.data",
        "poisoned": "mishaps.data",
        "ragged": "faults.ragged",
        "worded": "faults.worded",
    }.items():
        (project / f"conf/data/{name}.yaml").write_text(f"_target_: {target}\n")
    return project


def replay(project, step, run="run"):
    return json.loads(project.onward("replay", run, "--step", step, "--json").out)


def contents(folder):
    paths = [each for each in folder.rglob("*") if "__pycache__" not in each.relative_to(folder).parts[:1]]
    return {each: (each.lstat().st_mtime_ns, each.lstat().st_nlink) for each in paths}


def by_hand(state, samples):
    """The losses of the samples, and the norms of the layers' gradients, in plain torch."""
    model = mine.Net(dropout=0.0)
    model.load_state_dict(state)
    losses = [mine.task(model, torch.utils.data.default_collate([each])) for each in samples]
    (sum(each.total for each in losses) / sum(each.count for each in losses)).backward()
    layers = {
        name: math.hypot(layer.weight.grad.norm(), layer.bias.grad.norm())
        for name, layer in model.named_modules()
        if getattr(layer, "weight", None) is not None and layer.weight.grad is not None
    }
    return [(each.total / each.count).item() for each in losses], layers


def test_a_step_that_the_run_has_not_made_is_refused(project):
    project.train("run", "duration=2")
    for step in (0, 3):
        result = project.onward("replay", "run", "--step", step, "--json", code=2)
        assert "from 1 to 2" in result.err and not result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [],
        pytest.param(["launcher.ranks=2"], marks=pytest.mark.exhaustive),
        pytest.param(["launcher.ranks=2", "strategy=fsdp"], marks=pytest.mark.exhaustive),
        pytest.param(["launcher.ranks=2", "strategy=elastic"], marks=pytest.mark.exhaustive),
    ],
    ids=["one rank", "ddp", "fsdp", "elastic, replayed on one rank"],
)
def test_a_spikes_warning_gives_the_command_that_finds_its_sample(faults, words):
    settings = ["data=poisoned", "+data.poisoned=[[145,146]]", "batch_size=7", "micro_batch_size=2"]
    settings += ["+model.dropout=0", "duration=24", "spikes.window=32", "checkpoint.keep_every=20"]
    trained = faults.train("my run", *settings, *words)
    command = shlex.split(re.search(r"`onward (replay .*?)`", trained.err)[1])
    assert command == ["replay", "my run", "--step", "21"]
    before = contents(faults.path)
    result = faults.onward(*command, "--json")
    report = json.loads(result.out)
    assert contents(faults.path) == before and "checkpoint of step 20 to step 22" in result.err
    assert (
        report["samples"] == list(range(140, 147)) and report["matches_log"] and report["non_finite"] is None
    )
    points = mishaps.data(poisoned=[(145, 146)]).train
    losses, layers = by_hand(weights("my run", 20), [points[each] for each in range(140, 147)])
    assert report["losses"] == pytest.approx(losses, rel=1e-4) and max(losses) == losses[5]
    assert report["layers"] == pytest.approx(layers, rel=1e-4)
    assert report["grad_norm"] == pytest.approx(math.hypot(*layers.values()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [],
        pytest.param(["launcher.ranks=2", "workers=1"], marks=pytest.mark.exhaustive),
        pytest.param(["launcher.ranks=2", "strategy=fsdp"], marks=pytest.mark.exhaustive),
    ],
    ids=["one rank", "ddp", "fsdp"],
)
def test_a_dropped_batch_is_shown_beside_the_one_that_was_trained_on(faults, words):
    settings = ["data=faulty", "+data.bad=[19]", "+data.factor=nan", "batch_size=8", "micro_batch_size=2"]
    faults.train("run", *settings, "+model.batch_norm=true", "log.every=1", *words)
    report = replay(faults, 3)
    logged = curves("run")
    assert (report["loss"], report["grad_norm"]) == (logged["train/loss"][3], logged["train/grad_norm"][3])
    assert report["samples"] == list(range(24, 32)) and report["non_finite"] == "stem"
    (dropped,) = report["dropped"]
    assert [n for n, loss in zip(dropped["samples"], dropped["losses"], strict=True) if loss == "NaN"] == [19]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_update_that_a_run_failed_in_is_explained(faults):
    faults.train("run", "data=faulty", "task._target_=faults.raising", "eval.check=false", code=1)
    text = faults.onward("replay", "run", "--step", "3").out
    assert re.search(r"\n  14 +KeyError: 'a strange sample'\n", text) and "It failed: KeyError" in text
    faults.train("nan", "data=faulty", "task._target_=faults.rooted", "non_finite_retries=0", code=1)
    report = replay(faults, 3, "nan")
    assert (report["non_finite"], report["non_finite_in"], report["trained"]) == ("stem", "gradient", False)
    assert 14 in report["samples"] and "dropped" in report["error"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_replay_that_is_not_what_the_run_did_says_so(project, tmp_path_factory):
    seed = tmp_path_factory.mktemp("data") / "seed.txt"
    seed.write_text("1")
    project.train("run", f"+data.path={seed}", "checkpoint.keep_every=4")
    seed.write_text("2")
    result = project.onward("replay", "run", "--step", "3", "--json")
    assert json.loads(result.out)["matches_log"] is False and "not what the run did: at step 2" in result.err
    assert "has changed" in project.onward("replay", "run", "--step", "6", code=2).err
    project.train("other", "duration=4", "+hooks.trouble.at.step9=raise")
    history = project / "other/history.json"
    history.write_text(history.read_text().replace("step9", "step2"))
    assert (
        "where the run did not: ZeroDivisionError"
        in project.onward("replay", "other", "--step", "3", code=1).err
    )


@pytest.mark.slow
def test_a_sample_has_its_own_text(faults):
    faults.train("run", "data=worded", "task._target_=faults.by_words", "duration=1")
    report = replay(faults, 1)
    assert report["losses"] == [2 * each for each in report["samples"]]


@pytest.mark.slow
def test_a_hook_whose_path_leads_into_the_run_writes_to_the_copy(faults):
    hook = ["+hooks.diary._target_=faults.Diary", "+hooks.diary.path=${run.dir}/diary"]
    faults.train("run", *hook, "duration=4", "checkpoint.keep_every=2")
    assert replay(faults, 3)["matches_log"]
    assert (faults / "run/diary").read_text().split() == ["1", "2", "3", "4"]


@pytest.mark.slow
def test_means_over_other_updates_are_not_compared(project):
    """As when `log.every` is a time."""
    project.train("run", "duration=6", "log.every=3", "checkpoint.keep_last=1", "checkpoint.keep_best=0")
    history = project / "run/history.json"
    history.write_text(history.read_text().replace("every: 3", "every: 2"))
    assert replay(project, 5)["matches_log"] is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ragged_samples_streams_and_tasks_that_take_turns(faults):
    faults.train("ragged", "data=ragged", "task._target_=faults.by_size")
    report = replay(faults, 1, "ragged")
    assert report["losses"] == [6 * each * (1 + each % 3) for each in report["samples"]]
    faults.train("stream", "+data.kind=stateful", "+hooks.trouble.at.step6=TERM", code=143)
    (faults / ".run_6_TERM").touch()
    report = replay(faults, 6, "stream")
    assert "batch 2 of" in report["samples"] and len(report["losses"]) == 6 and report["matches_log"]
    for part, name in {"model": "networks", "data": "data", "task": "task"}.items():
        (faults / f"conf/{part}/gan.yaml").write_text(f"_target_: adversaries.{name}\n")
    parts = [f"+components.{name}.match={name}.*" for name in ("generator", "discriminator")]
    faults.train(
        "gan",
        "model=gan",
        "data=gan",
        "task=gan",
        "+model.norm=true",
        "precision=fp64",
        *parts,
        "log.every=1",
    )
    report = replay(faults, 2, "gan")
    assert report["loss"] == curves("gan")["train/loss"][2] and all(report["losses"])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("words", "code"), [(["launcher.ranks=2"], 0), (["task._target_=faults.raising", "eval.check=false"], 1)]
)
def test_the_debugger_has_the_batch(faults, words, code):
    faults.train("run", "data=faulty", *words, code=code)
    command = [sys.executable, "-m", "onward", "replay", "run", "--step", "3", "--pdb", "--json"]
    done = subprocess.run(command, input="p batch['index'].tolist()\nq\n", capture_output=True, text=True)
    assert "(Pdb) [12, 13, 14" in done.stderr and json.loads(done.stdout)["step"] == 3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_long_replay_shows_progress_and_a_signal_leaves_nothing(project, tmp_path_factory):
    project.train("run", "duration=3", "+hooks.trouble.delay=0.2")
    run = record("run")
    (project / "run/run.json").write_text(json.dumps({**run, "step": 500}))
    for name in ("config.yaml", "history.json"):
        path = project / "run" / name
        path.write_text(path.read_text().replace("duration: 3", "duration: 500"))
    scratch = tmp_path_factory.mktemp("scratch")
    command = [sys.executable, "-m", "onward", "replay", "run", "--step", "500"]
    variables = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if re.match(r"At step \d+ of 500", line))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
    assert not list(scratch.glob("onward-*"))
