"""Scores of generated text, and sampled predictions."""

import json
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

from onward import Data, InputError
from onward.recipes.dpo import DPO
from onward.recipes.huggingface import causal_lm, pretrained_tokenizer
from onward.recipes.lm.chat import chat
from onward.recipes.lm.preferences import preferences
from onward.recipes.next_token import NextToken
from onward.recipes.prompts import prompts
from onward.recipes.rewards import exact_match
from support import assert_same, curves, saved_steps, wait_for, weights
from support.chats import byte_tokenizer, save_chat_model, scored_texts, turns, write_chats
from support.commands import fork_with_transformers
from support.training import Calls, fit, interrupt, paused

pytest.importorskip("peft", reason="needs the hf extra")

RECORDS = [{"prompt": "abc"[n % 3] * (1 + n % 4), "completion": "xyz"[n % 3], "id": n} for n in range(11)]
FUNCTIONS = """
def number(completion, record):
    return record["id"]

def code(completion, record):
    return sum(map(ord, completion)) * record["id"]
"""


@pytest.fixture
def project(project, monkeypatch):
    fork_with_transformers(monkeypatch)
    return project


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("tiny"))


def number(completion, record):
    return record["id"]


def train(run, tiny, *scores, held=RECORDS, options=None, **settings):
    files = {key: write_chats(Path(f"{key}.jsonl"), held) for key in ("val_path", "test_path")}
    data = chat(write_chats(Path("a.jsonl"), RECORDS), tiny, context=32, **files)
    task = NextToken(0, predict_tokens=3, scores=scores, **(options or {}))
    return fit(run, causal_lm(tiny), data, task, **{"duration": 2, "eval": {"every": 1}, **settings})


def test_scores_are_means_over_the_records_of_what_transformers_generates(tiny):
    held = [*RECORDS, {"prompt": "a", "completion": "never", "id": 50}]
    left_out = [{"prompt": "a" * 99, "completion": "x", "id": 1000}]
    best = {"every": 15, "metric": "val/exact_match"}
    trainer = train("run", tiny, "exact_match", number, held=left_out + held, duration=30, eval=best, lr=3e-2)
    assert len(trainer.data.val) < len(held)  # they are packed
    tokenizer, hits = byte_tokenizer(), 0
    for record in held:
        ids = tokenizer.apply_chat_template(turns(record["prompt"]), add_generation_prompt=True)["input_ids"]
        drawn = trainer.model.generate(torch.tensor([ids]), max_new_tokens=2, do_sample=False)[0, len(ids) :]
        hits += tokenizer.decode(drawn) == record["completion"] + "<|over|>"
    logged = curves("run")
    assert 0 < logged["val/exact_match"][30] == hits / 12 < 1
    assert list(logged["test/exact_match"].values()) == [max(logged["val/exact_match"].values())]
    assert logged["val/number"] == {15: 105 / 12, 30: 105 / 12}


def test_eval_batches_shortens_validation_alone_and_training_is_untouched(tiny):
    train("run", tiny, number, eval={"every": 1, "batches": 2})
    assert curves("run")["val/number"] == {1: 3.5, 2: 3.5}
    assert list(curves("run")["test/number"].values()) == [5]
    train("plain", tiny, eval={"every": 1, "batches": 2})
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)


def test_a_pause_in_the_middle_of_scoring_changes_nothing(tiny):
    calls = []

    def length(completion, record):
        calls.append(record)
        if len(calls) == 15:
            interrupt()
        return len(completion)

    with paused():
        train("paused", tiny, length)
    assert list(curves("paused")["val/length"]) == [1]
    train("paused", tiny, length)
    train("unbroken", tiny, length)
    assert_same("paused", "unbroken")


def test_a_file_that_changes_during_the_run_does_not_change_the_scores(tiny):
    def spoil(trainer):
        for name in ("val_path", "test_path"):
            write_chats(Path(f"{name}.jsonl"), [{**each, "id": 0} for each in RECORDS])

    train("run", tiny, number, hooks=[Calls(before_step=spoil)])
    assert {*curves("run")["val/number"].values(), *curves("run")["test/number"].values()} == {5}


def test_preferences_are_scored_by_their_chosen_reply(tiny):
    pairs = [{"prompt": each["prompt"], "chosen": "y", "rejected": "n", "id": each["id"]} for each in RECORDS]
    path = write_chats(Path("a.jsonl"), [*pairs, {**pairs[0], "prompt": "a" * 99, "id": 1000}])
    data = preferences(path, tiny, context=32, val_path=path, keep="id")
    task = DPO(sample_tokens=0, predict_tokens=2, scores=["exact_match", number])
    rows = fit("run", causal_lm(tiny), data, task, duration=1).predict("val")
    assert [(row["reference"], row["id"]) for row in rows[:11]] == [("y", n) for n in range(11)]
    assert curves("run")["val/number"] == {1: 5}


def test_what_cannot_be_scored_is_refused(tiny):
    def loss(completion, record):
        return 1

    with pytest.raises(InputError, match=r"Line 2 of .*val_path.jsonl: number of task.scores returned None"):
        train("a", tiny, number, held=[RECORDS[0], {**RECORDS[0], "id": None}])
    with pytest.raises(InputError, match="logs loss itself"):
        train("b", tiny, loss)
    rows = [(torch.arange(4), torch.arange(4))] * 4
    with pytest.raises(InputError, match="needs records to answer"):
        fit("c", causal_lm(tiny), Data(rows, rows), NextToken(0, scores="exact_match"))
    with pytest.raises(InputError, match="all 2 samples are the same"):
        NextToken(samples=2, temperature=0)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "completion": "42 ", "answer": "4"},
        {"prompt": turns("q"), "completion": turns("", "42")[1:]},
        {"messages": turns("a", "4", "q", "<think>4</think>42")},
        {"messages": turns("a", "4", "q"), "answer": 42},
        {"instruction": "q", "output": "42"},
        {"Question": "q", "Answer": "42"},
        {"prompt": "q", "completion": "", "answer": 42.0},
        {"prompt": "q", "answer": ["forty-two", "42"]},
    ],
)
def test_exact_match_finds_the_answer(record):
    texts = ["42", " 42\n", "<think>4</think>\n\n42", "4", "42.", ""]
    assert [exact_match(each, record) for each in texts] == [1, 1, 1, 0, 0, 0]


def test_exact_match_needs_an_answer_which_may_be_zero():
    assert exact_match("0", {"answer": 0}) == 1
    with pytest.raises(InputError, match="no text to compare"):
        exact_match("", {"prompt": "q", "answer": ""})


def asked(tiny, records, **options):
    tokenizer = pretrained_tokenizer("data.tokenizer", tiny)
    tokenizer.chat = True
    return prompts(write_chats(Path("q.jsonl"), records), tokenizer_json=tokenizer.to_json(), **options)


def test_samples_follow_the_model_s_distribution_at_the_temperature(tiny):
    data, model = asked(tiny, [{"prompt": "q"}]), causal_lm(tiny)
    batch = data.test.__getitems__([0])
    task = NextToken(predict_tokens=1, samples=2000, temperature=0.3)
    counts = Counter(each[0] for each in task.predict(model, {"prompts": batch["prompts"]})["tokens"] if each)
    chances, ids = (model(batch["prompts"][0][None]).logits[0, -1] / 0.3).softmax(-1).topk(5)
    assert [counts[each] / 2000 for each in ids.tolist()] == pytest.approx(chances.tolist(), abs=0.03)


def test_columns_that_cannot_be_kept_are_refused(tiny):
    with pytest.raises(InputError, match="Did you mean answer"):
        asked(tiny, [{"prompt": "q", "answer": 1}], keep=["answr"])
    with pytest.raises(InputError, match="writes the column index itself"):
        asked(tiny, [{"prompt": "q", "index": 1}], keep="index")


def job(tiny, *words):
    path = write_chats(Path("a.jsonl").absolute(), RECORDS)
    chosen = ["experiment=finetune_chat", f"model.name={tiny}", f"data.path={path}", f"data.val_path={path}"]
    small = ["data.context=32", "batch_size=2", "lr=3e-2", "task.sample_tokens=0", "task.predict_tokens=3"]
    return ["train", *chosen, *small, "mlflow.live=false", "device=cpu", *words]


def predicted(project, *words):
    project.onward("predict", "run", "out.jsonl", *words)
    return list(map(json.loads, (project / "out.jsonl").read_text().splitlines()))


QUESTIONS = [
    {"prompt": "a", "answer": "x"},
    {"prompt": "a", "answer": "y"},
    {"messages": turns("b", "y", "cc", system="S"), "chat_template_kwargs": {"brief": True}},
]
SAMPLED = ["data=prompts", "data.path=q.jsonl", "task.samples=4", "task.temperature=2", "data.keep=[answer]"]


@pytest.mark.slow
def test_sampled_rows_depend_on_the_seed_alone_and_are_chat_data(project, tiny):
    project.onward(*job(tiny, "duration=1", "task.scores=[exact_match]", "run.dir=run"))
    write_chats(project / "q.jsonl", QUESTIONS)
    rows = predicted(project, *SAMPLED)
    expected = [(index, n, answer) for index, answer in enumerate(["x", "y", None]) for n in range(4)]
    assert [(row["index"], row["sample"], row["answer"]) for row in rows] == expected
    assert len({row["text"] for row in rows}) == 12
    assert json.loads(rows[-1]["chat_template_kwargs"]) == {"brief": True}
    again = chat(str(project / "out.jsonl"), tiny, val_fraction=0, pack=False)
    assert scored_texts(again) == [row["text"] + "<|over|>" for row in rows]
    assert predicted(project, *SAMPLED, "batch_size=1") == rows
    assert predicted(project, *SAMPLED, "seed=5") != rows
    assert [row["id"] for row in predicted(project, "data.keep=[id]")] == list(range(11))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "words",
    [
        "strategy=fsdp memory.blocks=[model.layers.?]",
        "strategy=ddp model.lora_rank=2 workers=1",
        "strategy=fsdp memory.blocks=[*.layers.?] model.lora_rank=2",
    ],
)
def test_two_ranks_score_and_sample_as_one_and_through_a_kill(project, tiny, words):
    (project / "marks.py").write_text(FUNCTIONS)
    scores = "task.scores=[exact_match,marks.number,marks.code]"
    given = job(tiny, "duration=8", "eval.every=2", "checkpoint.every=2", scores, *words.split())
    for each in project.start_ranks(2, *given, "run.dir=run"):
        each.wait()
    logged = curves(project / "run")
    assert logged["val/number"] == dict.fromkeys([2, 4, 6, 8], 5)
    alone = ["launcher.ranks=1", "strategy=single"]
    found = json.loads(project.onward("eval", "run", "--split=val", "--checkpoint=8", "--json").out)
    assert found["val/code"] == logged["val/code"][8] > 0
    started = project.start_ranks(2, *given, "run.dir=killed")
    wait_for(lambda: saved_steps(project / "killed"))
    for each in started:
        each.process.kill()
    assert started[0].wait(None).code == -signal.SIGKILL
    started[1].wait(None)
    for each in project.start_ranks(2, *given, "run.dir=killed"):
        each.wait()
    torch.testing.assert_close(weights(project / "killed"), weights(project / "run"), rtol=0, atol=0)
    assert curves(project / "killed") == logged
    write_chats(project / "q.jsonl", QUESTIONS)
    assert predicted(project, *SAMPLED, "launcher.ranks=2") == predicted(project, *SAMPLED, *alone)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_s_winner_is_by_exact_match(project, tiny):
    words = job(tiny, "duration=40", "task.scores=[exact_match]", "eval.metric=val/exact_match")
    words.remove("lr=3e-2")
    project.onward(*words, "-m", "lr=1e-6,3e-2", "run.name=s")
    low, high = (
        curves(each)["val/exact_match"] for each in sorted(project.path.glob("runs/s/sweep_0/run_*"))
    )
    found = json.loads(project.onward("eval", "runs/s/sweep_0", "--split=val", "--json").out)
    assert found["val/exact_match"] == max(high.values()) > max(low.values())
