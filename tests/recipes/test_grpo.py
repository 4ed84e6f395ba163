import csv
import json
import math
import signal
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from onward import InputError
from onward.config.trees import target_modules
from onward.recipes.grpo import GRPO
from onward.recipes.huggingface import causal_lm
from onward.recipes.lm.chat import chat
from onward.recipes.lm.questions import questions
from onward.recipes.next_token import NextToken
from support import assert_same, curves, saved_steps, wait_for, weights
from support.chats import byte_tokenizer, save_chat_model, turns, write_chats
from support.commands import fork_with_transformers
from support.training import fit, pause_at, paused

pytest.importorskip("peft", reason="needs the hf extra")

RECORDS = [{"prompt": f"q{n}" + "?" * (n % 3), "answer": "ab"[n % 2]} for n in range(20)]
ENDS = [257, *range(60)]  # so that completions differ in length
JUDGES = "def letters(completion, record):\n    return sum(map(str.isalpha, completion))\n"


def letters(completion, record):
    return sum(map(str.isalpha, completion))


def has_answer(completion, record):
    return record["answer"] in completion


@pytest.fixture
def project(project, monkeypatch):
    fork_with_transformers(monkeypatch)
    return project


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("tiny"), eos_token_id=ENDS, vocab_size=262)


def read(tiny, records=RECORDS, **options):
    return questions(write_chats(Path("questions.jsonl"), records), tiny, **{"val_fraction": 0, **options})


def model(tiny, **options):
    torch.manual_seed(0)
    return causal_lm(tiny, **options)


class Watched(GRPO):
    """Notes each prompt's ids and group, by the updates that came before."""

    def __init__(self, reward=letters, **options):
        super().__init__(reward, **{"group": 4, "tokens": 5, "sample_tokens": 0, **options})
        self.groups = {}

    def sample(self, model, asked):
        drawn = super().sample(model, asked)
        for index, (prompt, _) in enumerate(asked if torch.is_grad_enabled() else ()):
            key = self._trainer.state.step, tuple(prompt.ids)
            self.groups[key] = drawn[index * self.group :][: self.group]
        return drawn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "beta"), [(0, 0), (2, 0.5), pytest.param(0, 0.5, marks=pytest.mark.exhaustive)]
)
def test_given_the_same_completions_the_updates_are_trl_s(tiny, rank, beta):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    def brief(completion, record):
        return -len(completion) * (record["answer"] == "a")

    def alphabetic(completion, record):  # some groups have nothing to learn from
        return letters(completion, record) * (record["answer"] == "a")

    records = [{**each, "prompt": turns(each["prompt"])} for each in RECORDS[:5]]
    ours = model(tiny, lora_rank=rank)
    start = {name: each.detach().clone() for name, each in ours.named_parameters() if each.requires_grad}
    task = Watched([alphabetic, brief], weights=[1, 0.3], beta=beta, temperature=0.8, chunk=7)
    settings = {"optimizer": {"_target_": "torch.optim.SGD"}, "scheduler": "constant", "clip_norm": None}
    fit(
        "run",
        ours,
        read(tiny, records),
        task,
        lr=0.1,
        duration=3,
        batch_size=5,
        micro_batch_size=2,
        **settings,
    )
    texts = []

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **named):
            drawn = [
                task.groups[self.state.global_step, tuple(ids)][row % 4] for row, ids in enumerate(prompt_ids)
            ]
            texts[:] = [each.text for each in drawn]
            return [each.ids + [each.end] * (each.end is not None) for each in drawn], None, None

    def for_trl(function):
        return lambda answer, **_: [
            function(text, {"answer": each}) for text, each in zip(texts, answer, strict=True)
        ]

    same = {"lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0, "logging_steps": 1}
    plain = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    sizes = {"max_steps": 3, "per_device_train_batch_size": 20, "num_generations": 4, "learning_rate": 0.1}
    config = trl.GRPOConfig(
        "trl", **same, **plain, **sizes, beta=beta, temperature=0.8, reward_weights=[1, 0.3]
    )
    theirs = model(tiny, lora_rank=rank)
    peer = Replaying(
        theirs,
        [for_trl(alphabetic), for_trl(brief)],
        config,
        train_dataset=Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(tiny),
    )
    peer.train()
    names = {"loss": "loss", "reward": "reward", "length": "completions/mean_length"} | (
        {"kl": "kl"} if beta else {}
    )
    for name, its in names.items():
        logged = [each[its] for each in peer.state.log_history[:3]]
        assert list(curves("run")[f"train/{name}"].values()) == pytest.approx(logged, rel=1e-3, abs=1e-6)
    for name, before in start.items():
        moved, expected = (each.get_parameter(name) - before for each in (ours, theirs))
        assert (moved - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.slow
def test_it_raises_the_exact_match_of_a_model_that_only_knows_how_to_guess(tmp_path):
    """The answer is the prompt's letter. Fine-tuning has shown both letters as replies to each prompt."""
    base = save_chat_model(tmp_path / "base", hidden_size=32, initializer_range=0.1, num_attention_heads=4)
    records = [{"prompt": f"{n}{letter * 3}", "answer": letter} for n in range(10, 50) for letter in "ab"]
    guesses = [turns(each["prompt"], letter) for each in records for letter in "ab"]
    data = chat(write_chats(Path("guesses.jsonl"), guesses), base, pack=False, val_fraction=0)
    fit("guessing", model(base), data, NextToken(0), duration=20, batch_size=16, lr=3e-2)
    task = GRPO("exact_match", tokens=2, sample_tokens=0)
    settings = {"duration": 100, "batch_size": 8, "lr": 3e-3, "scheduler": "constant"}
    settings |= {"init": {"path": "guessing"}, "eval": {"metric": "val/reward", "at_start": True}}
    fit("run", model(base), read(base, records, val_fraction=0.2), task, **settings)
    assert curves("run")["val/reward"][0] < 0.7
    assert curves("run")["val/reward"][100] > 0.9


def test_what_is_logged_is_of_completions_that_no_micro_batch_changes(tiny):
    tasks = {size: Watched([letters, has_answer], weights=[0.5, 2], show_every=2) for size in (1, 3)}
    for size, task in tasks.items():
        fit(
            f"run{size}",
            model(tiny),
            read(tiny, RECORDS[:3]),
            task,
            duration=2,
            micro_batch_size=size,
            lr=1e-9,
        )
    assert tasks[1].groups == tasks[3].groups
    assert len({str(each) for each in tasks[1].groups.values()}) == 6  # each update draws anew
    data = read(tiny, RECORDS[:3]).train
    groups = [(tasks[1].groups[1, tuple(prompt.ids)], query.record) for prompt, query in data]
    rewards = [
        [letters(each.text, record) / 2 + 2 * has_answer(each.text, record) for each in group]
        for group, record in groups
    ]
    drawn = [each for group, _ in groups for each in group]
    expected = {
        "reward": np.mean(rewards),
        "reward_std": np.std(rewards, axis=1, ddof=1).mean(),
        "rewards/letters": statistics.mean(letters(each.text, None) for each in drawn),
        "length": statistics.mean(min(5, len(each.ids) + 1) for each in drawn),
        "truncated": statistics.mean(len(each.ids) == 5 for each in drawn),
    }
    assert 0 < expected["truncated"] < 1
    assert {name: curves("run1")[f"train/{name}"][2] for name in expected} == pytest.approx(expected)
    (shown,) = (each for each in Path("run1/media").rglob("*") if each.is_file())
    assert any(all(each.text.encode() in shown.read_bytes() for each in group) for group, _ in groups)


@pytest.mark.parametrize(("rank", "beta"), [(0, 0.1), pytest.param(2, 0, marks=pytest.mark.slow)])
def test_a_pause_changes_no_bit(tiny, rank, beta):
    def train(run, *hooks):
        data = read(tiny, RECORDS[:8], val_fraction=0.25)
        settings = {"duration": 3, "eval": {"metric": "val/reward", "every": 2}}
        fit(run, model(tiny, lora_rank=rank), data, Watched(beta=beta), hooks, **settings)

    train("unbroken")
    with paused():
        train("paused", pause_at(1))
    train("paused", pause_at(1))
    assert_same("paused", "unbroken")
    assert not beta or curves("paused")["train/kl"][1] == 0 < curves("paused")["train/kl"][3]


def test_a_rare_reward_is_no_spike_and_none_at_all_is_no_fault(tiny, caplog):
    def rare(completion, record):
        return 0.1 + len(completion) * (task._trainer.state.step == 3)

    task = Watched(rare)
    fit("run", model(tiny), read(tiny), task, duration=4, batch_size=1, spikes={"window": 4})
    norms = list(curves("run")["train/grad_norm"].values())
    assert norms[:3] == [0, 0, 0]
    assert norms[3] > 0
    assert "spike" not in caplog.text


@pytest.mark.parametrize("value", [None, "1", math.nan, [1], torch.ones(2)])
def test_a_reward_that_is_no_number_names_the_record(tiny, value):
    task = Watched(lambda completion, record: value if record == RECORDS[1] else np.float32(1), tokens=1)
    with pytest.raises(InputError, match=r"Line 2 of .*questions.jsonl: lambda of task.reward returned"):
        fit("run", model(tiny), read(tiny, RECORDS[:2]), task)


def test_a_reward_that_raises_names_the_record_and_keeps_its_traceback(tiny):
    with pytest.raises(
        RuntimeError, match=r"Line 2 of .*has_answer of task.reward raised KeyError"
    ) as raised:
        fit("run", model(tiny), read(tiny, [RECORDS[0], {"prompt": "q"}]), Watched(has_answer))
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(RuntimeError, match=r"Line 1 of .*lambda of task.reward raised SystemExit"):
        fit("other", model(tiny), read(tiny, RECORDS[:1]), Watched(lambda *_: sys.exit()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": None}, "task.reward is not set"),
        ({"reward": "json.lods"}, "task.reward=json.lods does not exist. Did you mean loads"),
        ({"reward": [letters, letters]}, "two functions named letters"),
        ({"weights": [1, 2]}, "task.weights"),
        ({"weights": [math.nan]}, "task.weights"),
        ({"group": 1}, "task.group 2 or more"),
        ({"temperature": 0}, "task.temperature more than 0"),
    ],
)
def test_settings_that_cannot_learn_are_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        fit("run", model(tiny), read(tiny), Watched(**options))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"answer": "a"}, 'has no "prompt"'),
        ({"prompt": 4}, '"prompt" is not a list'),
        ({"messages": [{"role": "usr", "content": "q"}]}, "has the role"),
        ({"prompt": "q" * 40}, "has 44 tokens, and data.context is 32"),
    ],
)
def test_a_malformed_record_is_named(tiny, record, message):
    with pytest.raises(InputError, match=f"Line 2 of .*questions.jsonl.*{message}"):
        read(tiny, [RECORDS[0], record], context=32)


def test_each_form_of_record_gives_the_same_prompts_and_a_prompt_is_held_out_whole(tiny):
    def prompts(data):
        return [[prompt.ids for prompt, _ in each] for each in (data.train, data.val)]

    train, val = expected = prompts(read(tiny, RECORDS * 2, val_fraction=0.3))
    assert len(val) == 12
    assert not any(each in train for each in val)
    answered = prompts(read(tiny, [turns(each["prompt"], "a") for each in RECORDS * 2], val_fraction=0.3))
    assert sorted(answered[0] + answered[1]) == sorted(train + val)
    for form in (turns, lambda text: {"question": text}):
        assert (
            prompts(read(tiny, [form(each["prompt"]) for each in RECORDS * 2], val_fraction=0.3)) == expected
        )
    with Path("questions.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Answer"], *map(dict.values, RECORDS * 2)])
    assert prompts(questions("questions.csv", tiny, val_fraction=0.3)) == expected
    other = [{**each, "answer": "c"} for each in RECORDS]
    assert read(tiny).train.fingerprint != read(tiny, other).train.fingerprint


def test_without_a_template_a_prompt_is_continued(tiny):
    byte_tokenizer(None).save_pretrained("base")
    for data in (read("base"), read(tiny, chat=False)):
        assert data.train[0][0].ids == byte_tokenizer()("q0")["input_ids"]
        assert not data.info["tokenizer"].chat


def job(project, tiny, *words):
    (project / "judges.py").write_text(JUDGES)
    path = write_chats(project / "questions.jsonl", RECORDS)
    chosen = ["experiment=grpo", f"model.name={tiny}", f"data.path={path}", "task.reward=judges.letters"]
    sizes = ["task.group=4", "task.tokens=6", "task.sample_tokens=3", "lr=3e-3", "log.every=1"]
    return ["train", *chosen, *sizes, "mlflow.live=false", "device=cpu", *words]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_run_learns_the_same_and_serves_every_command(project, tiny):
    words = job(project, tiny, "duration=24", "checkpoint.every=3", "lr=2e-2")
    started = project.start(*words, "run.dir=killed")
    wait_for(lambda: saved_steps(project / "killed"))
    started.process.kill()
    started.wait(-signal.SIGKILL)
    project.onward("resume", "killed")
    project.onward(*words, "run.dir=unbroken")
    assert_same(project / "killed", project / "unbroken")
    rewards = list(curves(project / "killed")["val/reward"].values())
    scores = json.loads(project.onward("eval", "killed", "--split", "val", "--json").out)
    assert scores["val/reward"] == max(rewards) > rewards[0]
    project.onward("predict", "killed", "rows.jsonl", "task.samples=2", "data.keep=[answer]")
    rows = list(map(json.loads, (project / "rows.jsonl").read_text().splitlines()))
    assert len(rows) == 4
    assert all({"prompt": row["prompt"], "answer": row["answer"]} == RECORDS[row["index"]] for row in rows)
    project.onward("sample", "killed", "--prompt", "q1", "--tokens", "2")
    project.onward("export", "killed", "folder")
    exported = load_file(project / "folder/model.safetensors")
    assert torch.equal(
        exported["model.norm.weight"], weights(project / "killed", "best")["model.norm.weight"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "strategy=fsdp memory.blocks=[model.layers.?] task.beta=0.1",
        pytest.param(
            "strategy=fsdp memory.blocks=[*.layers.?] model.lora_rank=2", marks=pytest.mark.exhaustive
        ),
        pytest.param("strategy=ddp model.lora_rank=2 task.beta=0.1", marks=pytest.mark.exhaustive),
        pytest.param("strategy=ddp", marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_train_as_one_and_keep_their_bits_through_a_kill(project, tiny, words):
    short = job(project, tiny, "duration=6", "checkpoint.every=2", "task.tokens=12", "data.val_fraction=0.15")
    same = [word for word in words.split() if word.startswith(("model.", "task."))]
    project.onward(*short, *same, "run.dir=one")
    for each in project.start_ranks(2, *short, *words.split(), "run.dir=two"):
        each.wait()
    for name in ("train/loss", "train/grad_norm", "train/reward", "val/reward", "val/length"):
        assert curves(project / "two")[name] == pytest.approx(curves(project / "one")[name], rel=1e-3)
    started = project.start_ranks(2, *short, *words.split(), "run.dir=killed")
    wait_for(lambda: saved_steps(project / "killed"))
    for each in started:
        each.process.kill()
    for each in started:
        each.wait(None)
    for each in project.start_ranks(2, *short, *words.split(), "run.dir=killed"):
        each.wait()
    torch.testing.assert_close(weights(project / "killed"), weights(project / "two"), rtol=0, atol=0)
    assert curves(project / "killed") == curves(project / "two")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiled_it_trains_alike(project, tiny):
    short = job(project, tiny, "duration=4", "task.beta=0.1")
    project.onward(*short, "run.dir=plain")
    project.onward(*short, "compile=true", "run.dir=compiled")
    for name in ("train/grad_norm", "val/reward"):
        assert curves(project / "compiled")[name] == pytest.approx(curves(project / "plain")[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_is_won_by_reward_and_starts_the_next_run(project, tiny):
    words = job(project, tiny, "duration=12", "model.lora_rank=2", "eval.every=12")
    project.onward(*words, "-m", "lr=1e-9,5e-2", "run.dir=sweep")
    worst, best = sorted(curves(project / f"sweep/run_{n}")["val/reward"][12] for n in (0, 1))
    assert best > worst
    project.onward(*words, "model.name=sweep", "duration=1", "eval.at_start=true", "run.dir=next")
    assert curves(project / "next")["val/reward"][0] == best


@pytest.mark.slow
def test_a_reward_is_frozen_with_the_code_unless_an_override_names_it(project, tiny):
    def scored(*words):
        return json.loads(project.onward("eval", "run", "--split=val", "--json", *words).out)

    project.onward(*job(project, tiny, "duration=1", "run.dir=run"))
    (project / "judges.py").write_text("letters = lambda *_: -1\nnew = lambda *_: -2\n")
    found = scored("task.scores=[exact_match,judges.letters,judges.new]")
    assert found["val/reward"] == curves(project / "run")["val/reward"][1]
    assert (found["val/letters"], found["val/new"]) == (-1, -2)
    assert scored("task.reward=judges.letters")["val/reward"] == -1


def test_the_modules_of_rewards_and_scores_are_among_those_to_freeze():
    task = {"_target_": "onward.GRPO", "reward": "judges.a", "scores": ["exact_match", "marks.more.b"]}
    assert target_modules([{"task": task}, {"task": {"reward": 0.5}}]) == ["judges", "marks", "onward"]


def test_what_fine_tuning_held_out_of_the_same_file_is_held_out(tiny):
    records = [{"prompt": each["prompt"], "completion": each["answer"]} for each in RECORDS]
    held = [query.number for _, query in read(tiny, records, val_fraction=0.3).val]
    assert held == chat("questions.jsonl", tiny, val_fraction=0.3).val.numbers
    data = read(tiny, [*records, *({**each, "completion": "c"} for each in records)], val_fraction=0.3)
    assert {query.number % 20 for _, query in data.val}.isdisjoint(each.number % 20 for _, each in data.train)


@pytest.mark.parametrize("key", ["reward", "scores"])
def test_a_record_without_an_answer_is_refused_before_the_first_update(tiny, key):
    data = read(tiny, [*RECORDS, {"prompt": "q", "answer": ""}], test_path="questions.jsonl")
    data.train[:] = data.train[: None if key == "reward" else -1]
    task = Watched(**{key: "exact_match"})
    with pytest.raises(InputError, match=r"Line 21 of .*questions.jsonl: exact_match has no text"):
        fit("run", model(tiny), data, task, batch_size=1, duration=2)
    assert not task.groups


def test_a_text_beside_a_question_is_not_taken_for_the_prompt(tiny):
    records = [{"question": "q0", "text": "the solution"}]
    with pytest.raises(InputError, match=r'Line 1 of .* has both "text" and "question". Set data.field'):
        read(tiny, records)
    assert read(tiny, records, field="question").train[0][0] == read(tiny).train[0][0]
