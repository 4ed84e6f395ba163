import csv
import json
import math
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from onward import InputError
from onward.recipes.dpo import DPO
from onward.recipes.huggingface import causal_lm
from onward.recipes.lm.preferences import preferences
from onward.recipes.next_token import NextToken
from support import assert_same, curves, reading, saved_steps, wait_for, weights
from support.chats import TEMPLATE, save_chat_model, turns, write_chats
from support.training import fit, pause_at, paused

pytest.importorskip("peft", reason="needs the hf extra")

RECORDS = [
    {"prompt": f"q{n}", "chosen": "yes" + "!" * (n % 3), "rejected": "no" * (1 + n % 4)} for n in range(20)
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("tiny"), intermediate_size=1536)


def read(tiny, records=RECORDS, **options):
    return preferences(write_chats(Path("pairs.jsonl"), records), tiny, **{"val_fraction": 0, **options})


def as_messages(record):
    prompt, chosen, rejected = (*turns(record["prompt"], record["chosen"]), turns("", record["rejected"])[1])
    return {"prompt": [prompt], "chosen": [chosen], "rejected": [rejected]}


def model(tiny, **options):
    torch.manual_seed(0)
    return causal_lm(tiny, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_losses_rewards_and_updates_are_trl_s(tiny, rank):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    records = list(map(as_messages, RECORDS[:6]))
    records[1]["prompt"] = turns("a", "b", "c", system="S")
    theirs = model(tiny, lora_rank=rank)
    same = {"lr_scheduler_type": "constant", "optim": "sgd", "max_grad_norm": 0, "logging_steps": 1}
    plain = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    sizes = {"max_steps": 3, "per_device_train_batch_size": 6, "learning_rate": 0.02, "beta": 0.3}
    config = trl.DPOConfig("trl", **same, **plain, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    peer = trl.DPOTrainer(
        theirs, None, config, train_dataset=Dataset.from_list(records), processing_class=tokenizer
    )
    peer.train()

    ours = model(tiny, lora_rank=rank)
    start = {name: each.detach().clone() for name, each in ours.named_parameters() if each.requires_grad}
    settings = {"optimizer": {"_target_": "torch.optim.SGD"}, "scheduler": "constant", "clip_norm": None}
    task = DPO(0.3, chunk=7, sample_tokens=0)
    fit(
        "run",
        ours,
        read(tiny, records),
        task,
        lr=0.02,
        duration=3,
        batch_size=6,
        micro_batch_size=4,
        **settings,
    )
    names = {"loss": "loss", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    names |= {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    for name, its in names.items():
        logged = [each[its] for each in peer.state.log_history[1:3]]
        assert [curves("run")[f"train/{name}"][step] for step in (2, 3)] == pytest.approx(logged, abs=1e-4)
    for name, before in start.items():
        moved, expected = (each.get_parameter(name) - before for each in (ours, theirs))
        assert (moved - expected).norm() < 2e-3 * expected.norm(), name


@pytest.mark.parametrize("rank", [0, 2])
def test_a_resume_has_the_same_reference_which_is_that_of_init_path(tiny, rank):
    def train(run, *hooks, **settings):
        fit(run, model(tiny, lora_rank=rank), read(tiny), DPO(sample_tokens=0), hooks, duration=3, **settings)

    train("first")
    later = {"init": {"path": "first"}, "checkpoint": {"every": 1, "keep_last": 3}}
    train("unbroken", **later)
    with paused():
        train("paused", pause_at(1), **later)
    train("paused", pause_at(1), **later)
    assert_same("paused", "unbroken")
    assert curves("paused")["train/loss"][1] == pytest.approx(math.log(2))
    assert curves("paused")["train/margin"][3] > 0
    with reading("paused") as reader:
        reference = reader.state("task", "own")["reference"]
    assert all(torch.equal(each, weights("first")[name]) for name, each in reference.items())
    assert all("lora_" in name for name in reference) == bool(rank)


def test_dropout_is_no_reward(tmp_path):
    tiny = save_chat_model(tmp_path / "noisy", attention_dropout=0.5)
    fit("run", model(tiny), read(tiny), DPO(sample_tokens=0), duration=1)
    assert curves("run")["train/margin"][1] == pytest.approx(0, abs=1e-6)


def test_each_form_of_record_gives_the_same_samples(tiny):
    listed = list(map(as_messages, RECORDS))
    whole = [{side: each["prompt"] + each[side] for side in ("chosen", "rejected")} for each in listed]
    beside = [{**each, "prompt": "shown twice", "messages": each["chosen"]} for each in whole]
    twice = [{**each, "prompt": each["chosen"][:1]} for each in whole]
    asked = [{**each, "prompt": None, "question": each["prompt"], "system": ""} for each in RECORDS]
    found = {read(tiny, each).train.fingerprint for each in (RECORDS, listed, whole, beside, twice, asked)}
    for records in (RECORDS, [{name: json.dumps(value) for name, value in each.items()} for each in listed]):
        with Path("pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([map(str.title, records[0]), *map(dict.values, records)])
        found.add(preferences("pairs.csv", tiny, val_fraction=0).train.fingerprint)
    assert len(found) == 1
    data = read(tiny)
    _, targets = data.collate([data.train[1]])["pairs"]
    texts = [data.info["tokenizer"].backend.decode(row[row >= 0].tolist(), False) for row in targets]
    assert texts == ["yes!<|over|>\n", "nono<|over|>\n"]


def test_turns_in_the_prompt_come_before_sides_that_begin_with_a_question(tiny):
    earlier = turns("a", "b", system="S")
    sides = {"chosen": turns("q", "yes"), "rejected": turns("q", "no")}
    whole = {name: earlier + each for name, each in sides.items()}
    assert (
        read(tiny, [{"prompt": earlier, **sides}]).train.fingerprint == read(tiny, [whole]).train.fingerprint
    )


def test_both_sides_are_scored_after_the_same_tokens_if_only_one_reasons(tiny):
    thought = "<think>{{ turn.reasoning_content }}</think>"  # empty for a plain reply, as Qwen3's
    template = TEMPLATE.replace("{{ turn.c", "{% if loop.index == 2 %}" + thought + "{% endif %}{{ turn.c")
    chosen = [{"role": "assistant", "content": "yes", "reasoning_content": "hm"}]
    data = read(tiny, [{"prompt": "q", "chosen": chosen, "rejected": "no"}], template=template)
    decode = data.info["tokenizer"].decode
    (one, other), ends = zip(
        *(
            (decode(ids[: (targets < 0).sum() + 1].tolist()), targets[targets >= 0])
            for ids, targets, _ in data.train[0]
        ),
        strict=True,
    )
    assert one == other
    assert [one + decode(each.tolist()) for each in ends] == [
        "q\n<think>hm</think>yes\n",
        "q\n<think></think>no\n",
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, 'has no "rejected"'),
        ({"chosen": "a", "rejected": "b"}, 'has no "prompt"'),
        ({"prompt": "q", "chosen": 4, "rejected": "b"}, '"chosen" has no text'),
        ({"prompt": "q", "chosen": [], "rejected": "b"}, '"chosen" is empty'),
        ({"chosen": turns("q", "a"), "rejected": turns("other", "b")}, "differ before the reply"),
    ],
)
def test_a_malformed_record_is_named(tiny, record, message):
    with pytest.raises(InputError, match=f"Line 2 of .*pairs.jsonl.*{message}"):
        read(tiny, [RECORDS[0], record])


def test_a_pair_is_left_out_whole_and_a_prompt_is_held_out_whole(tiny, caplog):
    odd = [{**RECORDS[0], "rejected": ""}, {**RECORDS[0], "prompt": "q" * 40}]
    data = read(
        tiny, odd + RECORDS + [{**each, "chosen": "sure"} for each in RECORDS], context=32, val_fraction=0.3
    )
    assert "Line 1 of" in caplog.text
    assert "Line 2 of" in caplog.text
    assert len(data.train) + len(data.val) == 40
    asked = [
        {tuple(inputs[targets < 0].tolist()) for (inputs, targets, _), _ in each}
        for each in (data.train, data.val)
    ]
    assert asked[0].isdisjoint(asked[1])


def test_pairs_are_for_dpo_alone(tiny):
    data = read(tiny)
    batch = data.collate([data.train[0]])
    with pytest.raises(InputError, match="task=next_token needs"):
        NextToken()(model(tiny), batch)
    with pytest.raises(InputError, match="Use data=preferences"):
        DPO()(model(tiny), batch["pairs"])


def job(tiny, *words):
    path = write_chats(Path("pairs.jsonl").absolute(), RECORDS)
    chosen = ["experiment=dpo", f"model.name={tiny}", f"data.path={path}", "data.context=32", "batch_size=4"]
    return ["train", *chosen, "lr=3e-3", "log.every=1", "mlflow.live=false", "device=cpu", *words]


@pytest.mark.slow
def test_a_killed_run_learns_the_same_and_serves_every_command(project, tiny):
    words = job(tiny, "duration=30", "checkpoint.every=3")
    assert "Did you mean task.beta" in project.onward(*words, "task.betta=1", code=2).text
    started = project.start(*words, "run.dir=killed")
    wait_for(lambda: saved_steps(project / "killed"))
    started.process.kill()
    started.wait(-signal.SIGKILL)
    project.onward("resume", "killed")
    project.onward(*words, "run.dir=unbroken")
    assert_same(project / "killed", project / "unbroken")
    logged = curves(project / "killed")
    assert logged["val/accuracy"][30] == 1
    scores = json.loads(project.onward("eval", "killed", "--split", "val", "--json").out)
    assert scores["val/loss"] == min(logged["val/loss"].values()) < 0.3
    project.onward("predict", "killed", "rows.jsonl", "task.predict_tokens=3")
    rows = list(map(json.loads, (project / "rows.jsonl").read_text().splitlines()))
    assert [row["reference"] for row in rows] == [RECORDS[row["index"]]["chosen"] for row in rows] != []
    project.onward("sample", "killed", "--prompt", "q1", "--tokens", "2")
    project.onward("export", "killed", "folder")
    exported = load_file(project / "folder/model.safetensors")
    assert torch.equal(
        exported["model.norm.weight"], weights(project / "killed", "best")["model.norm.weight"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        ("strategy=fsdp memory.blocks=[model.layers.?] memory.recompute=true", 1e-3),
        pytest.param("strategy=ddp", 1e-3, marks=pytest.mark.exhaustive),
        pytest.param("strategy=ddp model.lora_rank=2", 1e-3, marks=pytest.mark.exhaustive),
        pytest.param(
            "strategy=fsdp memory.blocks=[*.layers.?] model.lora_rank=2",
            1e-3,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "strategy=fsdp memory.blocks=[model.layers.?] precision=bf16", 5e-2, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_two_ranks_train_as_one_and_resume_with_one_stored_reference(project, tiny, words, tolerance):
    short = job(tiny, "duration=6", "task.sample_tokens=0", "checkpoint.every=3", "checkpoint.keep_last=2")
    same = [word for word in words.split() if word.startswith(("model.", "precision"))]
    project.onward(*short, *same, "run.dir=one")
    for each in project.start_ranks(2, *short, *words.split(), "run.dir=two"):
        each.wait()
    for name in ("train/loss", "train/grad_norm", "val/loss", "val/margin"):
        assert curves(project / "two")[name] == pytest.approx(curves(project / "one")[name], rel=tolerance)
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
    if words == "strategy=ddp":
        files = {each.stat().st_ino for each in project.path.glob("two/checkpoints/step_*/frozen.state.*")}
        assert len(files) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiled_it_trains_alike(project, tiny):
    short = job(tiny, "duration=6", "task.sample_tokens=0")
    project.onward(*short, "run.dir=plain")
    project.onward(*short, "compile=true", "run.dir=compiled")
    for name in ("train/loss", "val/loss"):
        assert curves(project / "compiled")[name] == pytest.approx(curves(project / "plain")[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_with_lora_and_scores_whose_checkpoint_then_teaches(project, tiny):
    words = job(tiny, "duration=4", "model.lora_rank=2", "task.sample_tokens=0", "task.predict_tokens=2")
    project.onward(*words, "-m", "task.beta=0.1,0.5", "task.scores=[exact_match]", "run.name=pairs")
    low, high = sorted(project.path.glob("runs/pairs/sweep_0/run_*"))
    assert 0 < curves(low)["val/margin"][4] < curves(high)["val/margin"][4]
    assert curves(high)["val/exact_match"][4] == 0  # no reply is that short
    chats = write_chats(project / "chats.jsonl", [turns(f"q{n}", "yes") for n in range(8)])
    taught = ["experiment=finetune_chat", f"data.path={chats}", "task=distill", "task.sample_tokens=0"]
    taught += [f"task.teacher={high}/checkpoints/best", f"model.name={high}", "duration=1", "log.every=1"]
    project.onward("train", *taught, "mlflow.live=false", "run.dir=taught")
    assert curves(project / "taught")["train/loss"][1] == pytest.approx(0, abs=1e-5)
