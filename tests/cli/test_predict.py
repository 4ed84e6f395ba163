"""`onward predict` and `onward eval --split`, on a user's job and on the recipes."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import onward
from support import chats, curves
from support.project import mine

TESTED = """
import mine
def data(size=22, rows=13):
    return mine.Data(mine.Points(size), mine.Points(5, 1), test=mine.Points(rows, 2))
class Task(mine.Hook):
    __call__ = staticmethod(mine.task)
    def after_step(self, trainer):  # so that the best checkpoint is not the last
        trainer.model.head.bias.data.add_(3 * (trainer.state.step > 6))
    def predict(self, model, batch):
        for _ in range(int(batch["index"][0]) % 3):  # as generation does, each rank as often as it likes
            model(batch["x"])
        return {"y": model(batch["x"])}
"""
OWN = ("data._target_=tested.data", "task._target_=tested.Task", "hooks=[ema]")


@pytest.fixture(autouse=True)
def _forget_the_projects_modules():
    yield
    sys.modules.pop("mine", None)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_predicts(path, count=13):
    found = rows(path)
    assert [row["index"] for row in found] == list(range(count))
    expected = onward.Run("run").model()(mine.Points(count, 2).x)
    torch.testing.assert_close(torch.tensor([row["y"] for row in found]), expected)


def test_eval_and_predict_default_to_the_test_scores_checkpoint(project):
    (project / "tested.py").write_text(TESTED)
    project.train("run", *OWN)
    scores = json.loads(project.onward("eval", "run", "--split", "test", "--json").out)
    assert scores["test/loss"] == curves("run")["test/loss"][12]
    project.onward("predict", "run", "out.jsonl", "data.rows=9", "eval.batches=1")
    assert_predicts("out.jsonl", 9)
    assert ".jsonl or .parquet" in project.onward("predict", "run", "out.csv", code=2).err
    assert "part of a run" in project.onward("predict", "run", "run/metrics.jsonl", code=2).err


def test_a_task_that_is_a_function_takes_predict_as_the_error_says(project):
    (project / "tested.py").write_text(
        f"{TESTED}mine.task.predict = lambda net, batch: dict(y=net(batch['x']))"
    )
    project.train("run", "data._target_=tested.data")
    project.onward("predict", "run", "out.jsonl")
    assert_predicts("out.jsonl")
    assert (
        "launcher=slurm" in project.onward("predict", "run", "a.jsonl", "launcher.dry_run=true", code=2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "all_reduce"])
def test_three_ranks_score_and_predict_what_one_does(project, strategy):
    (project / "tested.py").write_text(TESTED)
    project.ranks(3, "run", *OWN, f"strategy={strategy}", "memory.blocks=[blocks.*]")
    scores = json.loads(project.onward("eval", "run", "--split", "test", "--json").out)
    assert scores["step"] < 12
    assert scores["test/loss"] == pytest.approx(curves("run")["test/loss"][12], rel=1e-5)
    project.onward("predict", "run", "out.jsonl", "launcher.ranks=3")
    assert_predicts("out.jsonl")


@pytest.mark.slow
def test_a_ranks_command_line_does_not_show_the_config(project):
    shown = "lambda net, batch: dict(words=[' '.join(sys.orig_argv)] * len(batch['x']))"
    (project / "tested.py").write_text(f"{TESTED}import sys\nmine.task.predict = {shown}")
    project.train("run", "data._target_=tested.data", "vars.word=hunter2")
    project.onward("predict", "run", "out.jsonl", "launcher.ranks=2")
    (words,) = {row["words"] for row in rows("out.jsonl")}
    assert "out.jsonl" in words and "hunter2" not in words


def test_a_classifier_names_the_class_of_each_new_file(project):
    for place, colour in {"pets/red": (250, 0, 0), "pets/blue": (0, 0, 250)}.items():
        (project / place).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (4, 4), colour).save(project / place / f"{number}.png")
    (project / "new").mkdir()
    Image.new("RGB", (9, 9), (0, 9, 240)).save("new/a.JPG")
    Image.new("RGB", (5, 5), (240, 9, 0)).save("new/b.png")
    job = ("model=mlp", "data=image_folder", "task=classify", "data.path=pets", "data.size=4", "duration=20")
    project.onward("train", *job, "data.test_path=pets", "lr=1e-2", "mlflow.live=false", "run.dir=run")
    assert curves("run")["test/accuracy"] == {20: 1.0}
    project.onward("predict", "run", "out.parquet", "data.test_path=new")
    table = pd.read_parquet("out.parquet")
    assert table[["file", "name", "class"]].values.tolist() == [
        ["new/a.JPG", "blue", 0],
        ["new/b.png", "red", 1],
    ]
    assert np.stack(table["probabilities"]).sum(1) == pytest.approx(1)


def test_a_language_model_continues_each_prompt_as_sampling_does(project):
    (project / "abc.txt").write_text("abcdefg " * 200)
    small = ("model.layers=1", "model.width=16", "model.heads=1", "data.context=8", "task.sample_tokens=0")
    project.onward(
        "train", *small, "data.path=abc.txt", "duration=60", "lr=3e-2", "mlflow.live=false", "run.dir=run"
    )
    (project / "prompts.txt").write_bytes(b"\xef\xbb\xbfab\r\n\r\ndef\r\n")
    (project / "abc.txt").rename("gone.txt")
    words = ("predict", "run", "out.jsonl", "task.predict_tokens=5")
    project.onward(*words, "data=prompts", "data.path=prompts.txt")
    assert rows("out.jsonl") == [
        {"index": 0, "prompt": "ab", "text": "cdefg"},
        {"index": 1, "prompt": "def", "text": "g abc"},
    ]
    project.onward(*words, "data.path=gone.txt")
    assert all(row["prompt"] + row["text"] in "abcdefg " * 3 for row in rows("out.jsonl"))


@pytest.mark.slow
def test_a_chat_model_replies_to_each_packed_conversation_as_transformers_does(project):
    chats.tiny_model().save_pretrained("base")
    chats.byte_tokenizer().save_pretrained("base")
    pairs = [{"prompt": f"Number {'x' * number}?", "completion": f"It is {number}."} for number in range(6)]
    (project / "chats.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    (project / "test.jsonl").write_text("\n".join(map(json.dumps, pairs[::-1])))
    job = ("experiment=finetune_chat", "model.name=base", "data.path=chats.jsonl", "data.context=128")
    project.onward(
        "train", *job, "data.test_path=test.jsonl", "duration=2", "mlflow.live=false", "run.dir=run"
    )
    project.onward("predict", "run", "out.jsonl", "task.predict_tokens=6")
    project.onward(
        "predict", "run", "new.jsonl", "task.predict_tokens=6", "data=prompts", "data.path=test.jsonl"
    )
    model = onward.Run("run").model()
    tokenizer = chats.byte_tokenizer()
    for pair, row, new in zip(pairs[::-1], rows("out.jsonl"), rows("new.jsonl"), strict=True):
        turns = [{"role": "user", "content": pair["prompt"]}]
        given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**given, max_new_tokens=6, do_sample=False)[0, given["input_ids"].size(1) :]
        assert row["text"] == new["text"] == tokenizer.decode(ids)
        assert (row["reference"], new["prompt"]) == (pair["completion"], pair["prompt"])
