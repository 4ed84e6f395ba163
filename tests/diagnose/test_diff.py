import json
import shutil
import subprocess
import sys

import pytest

from support import saved_steps

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

FORKED = {"FORKED_RUNS": "0"}  # for replays on one rank, in a project that has not changed
FAULTS = """
import os
import torch
from onward import Hook

class Fault(Hook):
    \"\"\"Changes one thing about one update. The spare layer is never called, so no curve shows a change in it.\"\"\"

    def __init__(self, kind, step):
        self.kind, self.step = kind, step

    def before_fit(self, trainer):
        due = lambda: self.kind == "gradient" and trainer.state.step + 1 == self.step
        trainer.model.head.bias.register_hook(lambda gradient: gradient * (2 if due() else 1))

    def before_step(self, trainer):
        if self.kind == "batch" and trainer.state.step + 1 == self.step:
            trainer.data.train.y += 1

    @torch.no_grad()
    def after_step(self, trainer):
        if self.kind == "weights" and trainer.state.step == self.step:
            bias = trainer.model.spare.bias
            bias.copy_(bias.nextafter(bias + 1))
        if self.kind == "chance" and trainer.state.step == self.step:
            trainer.model.head.bias += int.from_bytes(os.urandom(4), "big") / 2**32
"""


def fault(project, kind, step):
    (project / "faults.py").write_text(FAULTS)
    return [f"+hooks.fault={{_target_:faults.Fault,kind:{kind},step:{step}}}"]


def diff(project, code=1, runs=("a", "b"), env=FORKED):
    return json.loads(project.onward("diff", *runs, "--json", code=code, env=env).out)


def verdict(project, **named):
    report = diff(project, **named)
    return report["first_step"], report["cause"], report["exact"]


def test_equal_runs_need_no_replay_whatever_they_log_and_evaluate(project):
    project.train("a")
    (project / "unused.py").write_text("")
    project.train("b", "log.every=3", "data.val=7")
    result = project.onward("diff", "a", "b")
    assert "Every update is the same" in result.out and "again" not in result.err
    report = diff(project, 0)
    assert report["first_step"] is None
    assert report["config"] == {"log.every": [2, 3], "data.val": ["<absent>", 7]}
    assert (report["code"], report["environment"]) == (["unused.py"], [])
    assert "length of val" in report["data"] and "train" not in str(report["data"])


@pytest.mark.parametrize(
    ("kind", "step", "words"),
    [
        ("weights", 3, []),  # shown only by a later checkpoint
        pytest.param("weights", 12, [], marks=exhaustive),
        pytest.param("gradient", 7, ["log.every=5"], marks=exhaustive),
        pytest.param("batch", 9, [], marks=exhaustive),
    ],
)
def test_the_update_and_its_cause_are_named_and_the_runs_are_only_read(project, kind, step, words):
    project.train("a")
    project.train("b", *fault(project, kind, step), *words)
    stamps = {path: path.lstat().st_mtime_ns for path in project.path.glob("[ab]/**/*")}
    assert verdict(project) == (step, kind, True)
    assert {path: path.lstat().st_mtime_ns for path in project.path.glob("[ab]/**/*")} == stamps


@exhaustive
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["seed=1"], (1, "weights")),
        (["batch_size=4", "log.every=null"], (1, "batch")),
        (["launcher.ranks=2", "strategy=fsdp"], (1, "gradient")),  # dropout draws by micro-batch
    ],
    ids=str,
)
def test_a_setting_shows_in_the_first_update(project, words, expected):
    project.train("a")
    project.train("b", *words)
    assert verdict(project, env=None) == (*expected, True)


@exhaustive
def test_a_change_long_before_the_interval_that_shows_it_is_traced_back(project):
    long = ["duration=80", "eval.every=null", "checkpoint.every=80"]
    project.train("a", *long)
    project.train("b", *long, *fault(project, "weights", 3))
    result = project.onward("diff", "a", "b", code=1, env=FORKED)
    assert "at update 3, in the weights (spare.bias)" in result.out
    assert result.err.count("Training a again") == 2


@exhaustive
def test_a_change_on_resume_is_found_though_both_end_with_one_config(project):
    plain = ["scheduler=constant", "scheduler.warmup=0"]
    project.train("a", *plain)
    project.train("b", *plain, "duration=5")
    project.onward("resume", "b", "duration=8", "lr=2e-2")
    project.onward("resume", "b", "duration=12", "lr=1e-2")
    report = diff(project)
    assert (report["first_step"], report["cause"]) == (6, "weights")
    assert report["config"]["lr"] == [1e-2, 2e-2]


@exhaustive
def test_a_run_that_ends_sooner_differs_after_its_end_but_an_unfinished_one_cannot_be_judged(project):
    plain = ["scheduler=constant", "scheduler.warmup=0"]
    project.train("a", *plain)
    project.train("b", *plain, "duration=7")
    assert verdict(project) == (8, "length", True)
    project.train("c", *plain, "+hooks.trouble.at.step7=TERM", code=143)
    assert "same up to step 7" in project.onward("diff", "a", "c", code=125, env=FORKED).err


@exhaustive
def test_the_last_update_of_cleaned_runs_is_replayed(project):
    project.train("a")
    project.train("b", *fault(project, "weights", 12))
    for run in "ab":
        project.onward("clean", run, "--yes")
        assert 12 not in saved_steps(project / run)
    assert verdict(project) == (12, "weights", True)


@exhaustive
def test_a_replay_that_is_not_the_run_is_not_believed(project):
    for run, seed in (("a", "0"), ("b", "1")):
        (project / "seed.txt").write_text(seed)
        project.train(run, "+data.path=seed.txt")
    result = project.onward("diff", "a", "b", code=1, env=FORKED)
    assert "by update 2, in train/loss" in result.out and "content of train.x" in result.out
    assert "Trained again, a first differs at step 2" in result.err
    for run in "cd":
        project.train(run, *fault(project, "chance", 7))
    assert verdict(project, runs="cd") == (7, "weights", False)


def test_what_cannot_be_replayed_is_compared_by_what_is_stored_and_errors_skip(project):
    project.train("a")
    project.train("b", "lr=2e-2")
    shutil.rmtree(project / "b/code")
    result = project.onward("diff", "a", "b", "--json", code=1)
    assert "frozen code" in result.err and not json.loads(result.out)["exact"]
    assert "is not a run" in project.onward("diff", "a", "nowhere", code=125).err
    project.onward("diff", "a", code=125)
    for path in project.path.glob("b/checkpoints/step_*/model.safetensors"):
        path.write_text("")
    assert "damaged" in project.onward("diff", "a", "b", code=125).err


@exhaustive
def test_git_bisect_finds_the_commit_that_changed_the_bits_past_a_broken_one(project, tmp_path_factory):
    def git(*words):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words]
        return subprocess.run(command, cwd=project.path, check=True, capture_output=True, text=True).stdout

    runs = tmp_path_factory.mktemp("runs")
    project.train(runs / "good")
    git("init")
    source = (project / "mine.py").read_text()
    changed = source.replace("nn.Tanh", "nn.ReLU")
    texts = {
        "first": source,
        "comment": source + "#\n",
        "broken": "1 / 0",
        "mended": source,
        "guilty": changed,
    }
    for subject, text in {**texts, "last": changed + "#\n"}.items():
        (project / "mine.py").write_text(text)
        git("add", "mine.py")
        git("commit", "-m", subject)
    git("bisect", "start", "HEAD", "HEAD~5")
    onward = f"{sys.executable} -B -m onward"
    run = f"{runs}/$(git rev-parse HEAD)"
    git(
        "bisect",
        "run",
        "sh",
        "-c",
        f"{onward} train experiment=tiny run.dir={run}; {onward} diff {runs}/good {run}",
    )
    assert git("log", "-1", "--format=%s", "bisect/bad") == "guilty\n"
    assert "skip" in git("bisect", "log")


WORDED = """
import torch
from onward import Data

def data(word):
    return Data([{"text": word if index == 5 else "a", "y": torch.ones(4)} for index in range(8)])

def task(model, batch):
    return (model(torch.ones(1, 6)) - len("".join(batch["text"]))).square().mean()
"""


@exhaustive
def test_other_text_in_a_batch_is_another_batch(project):
    (project / "worded.py").write_text(WORDED)
    (project / "conf/data/worded.yaml").write_text("_target_: worded.data\n")
    for run, word in {"a": "a", "b": "bb"}.items():
        words = ["data=worded", f"+data.word={word}", "task._target_=worded.task"]
        project.train(run, *words, "batch_size=8", "duration=2")
    assert verdict(project) == (1, "batch", True)
