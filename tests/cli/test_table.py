"""`onward table`: the numbers that go into a paper."""

import csv
import io
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt

import onward
from onward.cli import cleaning, scores, status
from onward.cli.arguments import parse
from onward.errors import InputError
from onward.run import creation, journal
from onward.run.pipeline import Pipeline, Stage
from onward.search import rungs, varying
from onward.search.sweep import Axes, Sweep
from support import curves
from support.searches import arrive, waiting_sweep
from support.training import Calls, fit

# Training pulls the slope through validation's, so the best step comes before the last.
OVERSHOOTS = """
import torch
from onward import Data, Loss

def data(validated=True):
    x = torch.rand(60, 1) + 1
    sets = [torch.utils.data.TensorDataset(each, each * k) for each, k in zip(x.split(20), (9, 3, 4))]
    return Data(sets[0], sets[1] if validated else None, test=sets[2])

def model():
    return torch.nn.Linear(1, 1)

def task(model, batch):
    error = model(batch[0]) - batch[1]
    return Loss(error.square().sum(), len(error), {"error": error.abs().sum()})
"""
JOB = [
    *(f"{group}._target_=overshoots.{group}" for group in ("model", "data", "task")),
    *("lr=0.3", "duration=20", "eval.every=2", "scheduler=constant", "mlflow.live=false"),
]


@pytest.fixture
def table(capfd):
    def call(path, *words, form="json"):
        capfd.readouterr()
        scores.table(parse(["table", str(path), "--format", form, *words]))
        out = capfd.readouterr().out
        return json.loads(out) if form == "json" else out

    return call


def ended(path, test, val=1.0, status="finished", lines=(), **config):
    """A run whose best step is 5 of 10."""
    best = {"metric": "val/loss", "mode": "min", "value": val, "step": 5}
    run = creation.create_run(
        Path(path), {**config, "run": {"name": "toy"}}, status=status, step=10, best=best
    )
    written = journal.Journal(run.journal)
    logged = [(5, {"val/loss": val, "val/f1": 0.5}), (10, {"val/loss": 9, "val/f1": 0.1})]
    for step, metrics in sorted([*logged, *lines], key=lambda line: line[0]):
        written.append({"step": step, "time": 0, "metrics": metrics})
    if test is not None:
        written.append({"step": 10, "time": 0, "metrics": {"test/loss": test}})
    written.close()
    return run


def sweep(path, runs):
    Path(path).mkdir(parents=True)
    creation.open_sweep(Path(path), "toy")
    for number, each in enumerate(runs):
        ended(f"{path}/run_{number}", **each)
    varying.note(Sweep(Path(path).absolute()), Axes(keys=["lr", "seed", "batch_size"]))


def means(rows, name="test/loss"):
    return [row["metrics"][name]["mean"] for row in rows]


@pytest.mark.slow
def test_each_score_is_what_eval_gives_of_the_result(project, table):
    (project / "overshoots.py").write_text(OVERSHOOTS)

    def check(run, *splits):
        scored = {}
        for split in splits:
            scored.update(json.loads(project.onward("eval", run, "--split", split, "--json").out))
        step = scored.pop("step")
        (row,) = table(run, "--metrics", ",".join(scored))
        assert row["metrics"] == {name: {"mean": value, "std": None} for name, value in scored.items()}
        assert (row["runs"], row["unfinished"]) == (1, 0)
        return step

    project.onward("train", *JOB, "duration=2", "run.dir=run")
    project.onward("resume", "run", "duration=20")
    assert 2 < check("run", "val", "test") < 20
    assert list(table("run")[0]["metrics"]) == ["test/loss", "test/error", "val/loss"]
    project.onward("train", *JOB, "checkpoint.keep_best=0", "run.dir=last")
    assert check("last", "val", "test") == 20
    project.onward("train", *JOB, "+data.validated=false", "run.dir=unvalidated")
    assert check("unvalidated", "test") == 20


@pytest.mark.slow
def test_a_pipeline_ends_with_its_table_where_eval_agrees_with_the_run(project, table):
    (project / "overshoots.py").write_text(OVERSHOOTS)
    stages = {"pre": ["train", *JOB], "score": "eval ${stage:pre} --split test"}
    (project / "study.yaml").write_text(json.dumps(stages))
    assert "stage  test/loss" in project.onward("pipeline", "study.yaml", "run.dir=study").out
    logged = curves("study/pre")["test/loss"][20]
    assert means(table("study")) == [logged, logged]


def climb(*hooks, test=True, train=(9.0,), **settings):
    """A weight that grows by 1 in each update. Validation is best at 3, and the test's loss is the weight."""

    def task(model, batch):
        error = model(batch[0]) - batch[1]
        return onward.Loss((error.abs() + 0 * error.square()).sum(), 1)  # a NaN reaches the gradient

    def of(*targets):
        return torch.utils.data.TensorDataset(torch.ones(len(targets), 1), torch.tensor(targets)[:, None])

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    tests = of(0.0) if test else None
    data = onward.Data(of(*train), of(3.0), test=tests, order=lambda epoch, generator: range(len(train)))
    plain = {
        "optimizer": {"_target_": "torch.optim.SGD", "momentum": 0, "weight_decay": 0},
        "scheduler": None,
        "clip_norm": None,
        "eval": {"every": 1},
    }
    fit("run", model, data, task, hooks, **{"lr": 1.0, "duration": 6, "batch_size": 1, **plain, **settings})


@pytest.mark.parametrize(("event", "test"), [("after_fit", False), ("after_step", True)])
def test_what_a_hook_logs_of_the_last_weights_is_not_taken_for_the_results(table, event, test):
    def log(trainer):
        if trainer.state.step == 6:
            trainer.log({"test/loss": 6.0})

    climb(Calls(**{event: log}), test=test)
    found = {name: each["mean"] for name, each in table("run")[0]["metrics"].items()}
    assert found == {"val/loss": 0, **({"test/loss": 3} if test else {})}


@pytest.mark.parametrize("keep_last", [1, 2])
def test_a_best_step_that_was_rolled_back_does_not_lend_its_score_to_the_result(table, keep_last):
    given = {
        "spikes": {"action": "rollback"},
        "non_finite_retries": 0,
        "checkpoint": {"keep_last": keep_last},
    }
    climb(train=(9.0, 9.0, 9.0, math.nan), duration="1epoch", **given)
    weight = onward.Run("run").weights()["weight"].item()
    assert weight < 3
    for cleaned in (False, True):
        if cleaned:
            assert cleaning.clean(parse(["clean", "run", "--yes"])) == 0
        rows = table("run")
        assert means(rows) == [weight]
        assert means(rows, "val/loss") == [3 - weight if keep_last == 2 else None]


def test_only_the_runs_that_status_counts_are_averaged_and_the_rest_are_named(table, capfd):
    tests = [0.31, 0.35, 0.42]
    finished = [{"lr": 0.1, "seed": seed, "test": test, "val": 1 + test} for seed, test in enumerate(tests)]
    others = [
        {"lr": lr, "seed": seed, "test": 50, "val": 0.01, "status": state}
        for lr, seed, state in [(0.1, 3, "failed"), (0.1, 4, "paused"), (0.2, 0, "paused")]
    ]
    sweep("grid", finished + others)
    first, second = rows = table("grid")
    assert first["metrics"]["test/loss"] == pytest.approx(
        {"mean": np.mean(tests), "std": np.std(tests, ddof=1)}
    )
    assert second["metrics"]["test/loss"] == {"mean": None, "std": None}
    shared = ("settings", "runs", "unfinished", "gpu_hours", "cpu_hours", "bill")
    status.status(parse(["status", "grid", "--groups", "--json"]))
    assert json.loads(capfd.readouterr().out) == [
        {**{key: row[key] for key in shared}, **row["metrics"]["val/loss"]} for row in rows
    ]
    assert table("grid", form="text").splitlines() == [
        "lr   test/loss          val/loss         runs    note",
        "0.1  0.36000 ± 0.05568  1.3600 ± 0.0557  3 of 5  1 failed; 1 paused",
        "0.2  -                  -                0 of 1  1 paused",
    ]
    for form in ("markdown", "latex", "csv"):
        assert "1 failed; 1 paused" in table("grid", form=form)


def test_a_pruned_setting_is_marked_and_not_pooled_with_one_that_finished(tmp_path, table):
    search = waiting_sweep(tmp_path / "search", 3)
    for run, score in zip(search.runs(), (1.0, 2.0, 3.0), strict=True):
        arrive(run, score)
    rungs.advance(search)
    with search.run("run_0").editing() as record:
        record.status = "finished"
    assert [row["note"] for row in table("search")] == [None, "pruned at rung 1", "pruned at rung 1"]
    (row,) = table("search", "--by", "dir")
    assert (row["runs"], row["note"], means([row], "val/loss")) == (1, "2 pruned", [1.0])


def test_a_score_that_is_missing_or_no_number_is_not_passed_over(table):
    pairs = [(0.1, 1.0), (0.1, math.nan), (0.2, 1.0), (0.2, None), (0.3, 1.0), (0.3, math.inf)]
    sweep("grid", [{"lr": lr, "seed": n % 2, "test": test} for n, (lr, test) in enumerate(pairs)])
    rows = table("grid")
    assert means(rows) == ["NaN", None, "Infinity"]
    assert rows[1]["note"] == "1 without test/loss"
    assert "NaN" in table("grid", form="latex")


def test_a_hooks_test_curve_is_read_at_the_best_step_or_not_at_all(table):
    lines = [(5, {"test/a": 0.5}), (10, {"test/a": 0.9}), (7, {"test/b": 0.7}), (10, {"test/b": 0.9})]
    ended("run", 2.0, lines=lines)
    (row,) = table("run")
    found = {name: each["mean"] for name, each in row["metrics"].items()}
    assert found == {"test/a": 0.5, "test/loss": 2.0, "val/loss": 1.0}
    assert means(table("run", "--metrics", "val/f1"), "val/f1") == [0.5]


def test_sweeps_and_settings_are_pooled_only_when_asked(table):
    sweep("runs/a", [{"lr": lr, "seed": 0, "batch_size": 8, "test": lr} for lr in (1, 2)])
    sweep("runs/b", [{"lr": 1.0, "seed": 1, "batch_size": size, "test": size} for size in (8, 15)])
    assert means(table("runs")) == [1, 2, 8, 15]
    assert [line.split()[0] for line in table("runs", form="text").splitlines()] == ["dir", *"aabb"]
    rows = table("runs", "--by", "lr")
    assert [(row["settings"], row["note"]) for row in rows] == [
        ({"lr": 1}, "pools 3 settings"),
        ({"lr": 2}, None),
    ]
    assert means(rows) == [8, 2]
    assert means(table("runs", "--by", "dir,lr")) == [1, 2, 11.5]
    assert means(table("runs", "--by", "seed")) == [1.5, 11.5]


def test_a_pipeline_has_its_stages_apart_with_eval_and_without_old_folders(table):
    pipeline = Pipeline("study")
    kinds = {"pre": "train", "score": "eval", "tune": "train", "later": "eval", "rows": "predict"}
    for name, test in [("pre", 1.0), ("tune", 2.0), ("tune.old_0", 99.0)]:
        ended(f"study/{name}", test, lr=0.1)
    with pipeline.editing() as contents:
        contents.stages = {name: Stage(name, kind, []) for name, kind in kinds.items()}
    folder = pipeline.folder(contents.stages["score"])
    folder.path.mkdir()
    (folder.path / "scores.json").write_text('{"step": 5, "test/loss": 3.0}')
    folder.exit_file.write_text("0")
    for words in ([], ["--by", "lr"]):
        rows = table("study", *words)
        assert [row["stage"] for row in rows] == ["pre", "score", "tune", "later"]
        assert means(rows) == [1, 3, 2, None] and rows[-1]["note"] == "1 waiting"
    assert means(table("study/score")) == [3]
    assert means(table("study/tune")) == [2]


def test_text_stays_text_and_a_secret_stays_hidden(table):
    texts = ["=1+1", "a|b *c* <i>&amp; `d` [e](f) $x_1$ \\", "one\ntwo\x1b[0m", "[50%]--{#^~}"]
    for number, text in enumerate(texts):
        ended(f"runs/run_{number}", -1.0, vars={"text": text, "api_key": f"hunter2-{number}"})
    assert [row["settings"]["vars.text"] for row in table("runs")] == texts
    cells = list(csv.DictReader(io.StringIO(table("runs", form="csv"))))
    assert [row["vars.text"] for row in cells] == ["'=1+1", *texts[1:]]
    assert cells[0]["test/loss mean"] == "-1.0"
    parsed = MarkdownIt().enable(["table", "strikethrough"]).parse(table("runs", form="markdown"))
    inline = [[(part.type, part.content) for part in each.children] for each in parsed if each.children]
    assert inline[5::5] == [[("text", text)] for text in [*texts[:2], r"one\ntwo\x1b[0m", texts[3]]]
    last = table("runs", form="latex").splitlines()[-3]
    assert last.startswith(r"{[}50\%{]}-{}-\{\#\textasciicircum{}\textasciitilde{}\} & ")
    assert len(table("runs", form="text").splitlines()) == 5
    for form in ("text", "markdown", "latex", "csv", "json"):
        assert "hunter2" not in str([table("runs", *by, form=form) for by in ([], ["--by", "vars.api_key"])])


@pytest.mark.parametrize(
    ("tests", "shown"),
    [
        ([0.9999991, 0.9999993], r"0.99999920 \pm 0.00000014"),
        ([1e-12, 3e-12], r"2 \times 10^{-12} \pm 1.4142 \times 10^{-12}"),
        ([0.0, 0.0], r"0 \pm 0"),
        ([123456.0], "123456"),
    ],
)
def test_the_digits_tell_close_scores_apart(table, tests, shown):
    sweep("grid", [{"seed": seed, "test": test} for seed, test in enumerate(tests)])
    assert f"${shown}$" in table("grid", form="latex")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--metrics", "test/los"], r"Did you mean test/loss\?"),
        (["run", "--by", "batch_sise"], r"Did you mean batch_size\?"),
        (["run", "--by", ","], "is empty"),
        (["nowhere"], "no run at or below nowhere"),
    ],
)
def test_a_mistake_is_refused(table, words, message):
    ended("run", 1.0)
    with pytest.raises(InputError, match=message):
        table(*words)


def test_the_runs_of_releases_are_read_without_torch():
    here = Path(__file__).parent
    for each in ("format_2/finished", "format_1/run", "release_1/ddp"):
        shutil.copytree(here / each, f"runs/{each}", symlinks=True)
    code = "import sys; sys.modules['torch'] = None; from onward.cli import main; main()"
    command = [sys.executable, "-c", code, "table", "runs", "--format", "json"]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert means(rows) == [None, 0.036952757896398916, None]
    assert means(rows, "val/loss") == [None, 0.04604831598567455, None]
