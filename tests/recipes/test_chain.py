"""A run as the base of the next, against the same chain made by way of exported folders."""

import json
import shutil
import signal

import pytest
import torch

from onward import InputError, Run
from onward.checkpoint import result
from onward.checkpoint.reader import data_seed_of
from onward.recipes.documents import documents
from onward.recipes.huggingface import causal_lm, data_tokenizer
from onward.recipes.lm.chat import chat
from onward.recipes.lm.preferences import preferences
from onward.recipes.lm.questions import questions
from support import assert_same, chats, curves, record, weights
from support.commands import fork_with_transformers

SHORT = "duration=4 batch_size=4 lr=1e-2 data.context=64 mlflow.live=false checkpoint.every=2 log.every=1"
CHAT = f"experiment=finetune_chat data.path=chats.jsonl task.sample_tokens=0 data.pack=false {SHORT}"
DPO = f"experiment=dpo data.path=pairs.jsonl {SHORT}"
TEMPLATE = chats.TEMPLATE.replace("<|over|>", "<|done|>")
NEW = ["<|done|>", "<|think|>", "<|tool|>"]
ADDING = f"data.special_tokens={json.dumps(NEW, separators=(',', ':'))} data.template=new.jinja"
LORA = "model.lora_rank=2"
TROUBLE = "+hooks.trouble._target_=mine.Trouble"
STOP = f"{TROUBLE} +hooks.trouble.at.step3=TERM"
ALSO = pytest.mark.exhaustive


@pytest.fixture
def train(project, monkeypatch):
    fork_with_transformers(monkeypatch)
    chats.save_chat_model(project / "base")
    (project / "new.jinja").write_text(TEMPLATE)
    chats.write_chats(project / "chats.jsonl", [chats.turns(str(n), f"<|think|>{n + 1}") for n in range(30)])
    pairs = [{"prompt": str(n), "chosen": f"<|tool|>{n}", "rejected": "no"} for n in range(30)]
    chats.write_chats(project / "pairs.jsonl", pairs)
    return lambda run, line, code=0: project.onward("train", f"run.dir={run}", *line.split(), code=code)


def test_special_tokens_are_single_ids_and_may_be_named_again(tmp_path):
    base = chats.save_chat_model(tmp_path / "base")
    grown = data_tokenizer(base, None, [*NEW, "<|over|>", NEW[0]])
    assert grown.encode("".join(NEW), add_special_tokens=False) == [262, 263, 264]
    assert data_tokenizer(None, grown.to_json(), NEW).to_json() == grown.to_json()


@pytest.mark.parametrize("tokens", [[1], [""], {"a": "b"}, 5, ["a"]])
def test_what_cannot_be_a_special_token_is_refused(tmp_path, tokens):
    with pytest.raises(InputError, match=r"data\.special_tokens"):
        data_tokenizer(chats.save_chat_model(tmp_path / "base"), None, tokens)


@pytest.mark.parametrize("build", [chat, documents, preferences, questions])
def test_each_kind_of_data_adds_the_special_tokens(tmp_path, build):
    record = {"text": "a", "prompt": "b", "completion": "c", "chosen": "d", "rejected": "e"}
    path = chats.write_chats(tmp_path / "records.jsonl", [record])
    data = build(path, chats.save_chat_model(tmp_path / "base"), val_fraction=0, special_tokens=NEW)
    assert data.info["vocab_size"] == 265


@pytest.mark.parametrize("name", ["", "stf"])
def test_a_pipeline_s_folder_or_a_misspelt_stage_is_refused_with_the_runs_there(tmp_path, name):
    (tmp_path / "sft").mkdir()
    (tmp_path / "sft/run.json").touch()
    with pytest.raises(InputError, match=f"The runs there are {tmp_path}/sft"):
        data_tokenizer(tmp_path / name, None)


def same_weights(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (LORA, f"{LORA} model.lora_dropout=0.1"),
        pytest.param("", "", marks=ALSO),
        pytest.param(LORA, "", marks=ALSO),
        pytest.param("", f"{LORA} model.dtype=bfloat16 precision=bf16", marks=ALSO),
    ],
)
def test_a_run_is_the_base_that_its_export_is_and_its_child_outlives_it(project, train, first, second):
    import transformers

    train("sft", f"{CHAT} model.name=base {ADDING} {first} data_seed=7")
    project.onward("export", "sft", "folder")
    shutil.rmtree(project / "base")
    train("theirs", f"{DPO} model.name=folder {second} {TROUBLE}")
    train(
        "ours", f"{DPO} model.name=sft {second} {TROUBLE} +hooks.trouble.at.step3=KILL", code=-signal.SIGKILL
    )
    parent = record(project / "sft")["id"]
    shutil.rmtree(project / "sft")
    project.onward("resume", "ours")
    assert_same(project / "ours", project / "theirs")
    assert record(project / "ours")["started_from"]["id"] == parent
    assert data_seed_of(result.find(project / "ours").checkpoint) == 7

    scores = json.loads(project.onward("eval", "ours", "--split", "val", "--json").out)
    assert scores["val/loss"] == pytest.approx(record(project / "ours")["best"]["value"])
    project.onward("export", "ours", "final")
    tokenizer = transformers.AutoTokenizer.from_pretrained(project / "final")
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.encode("".join(NEW), add_special_tokens=False) == [262, 263, 264]
    assert set(NEW) <= set(tokenizer.all_special_tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(project / "final")
    assert {257, 262} <= set(model.generation_config.eos_token_id)
    assert len(model.get_input_embeddings().weight) == 265


@pytest.mark.slow
@ALSO
def test_added_tokens_train_under_lora_also_in_a_bases_spare_rows(project, train):
    before = causal_lm(str(project / "base")).get_input_embeddings().weight
    train("sft", f"{CHAT} model.name=base {ADDING} {LORA}")
    after = causal_lm(str(project / "sft")).get_input_embeddings().weight
    assert (after[:264] != before).any(1).nonzero().flatten().tolist() == [262, 263]


@pytest.mark.slow
@ALSO
def test_a_base_that_may_still_change_or_has_changed_is_refused(project, train):
    train("sft", f"{CHAT} model.name=base {STOP}", code=143)
    assert "has not finished" in train("dpo", f"{DPO} model.name=sft", code=2).text
    assert not (project / "dpo").exists()
    train("early", f"{DPO} model.name=sft/checkpoints/latest")
    assert record(project / "early")["started_from"]["step"] == 3

    project.onward("resume", "sft")
    train("unsaved", f"{DPO} model.name=sft {TROUBLE} +hooks.trouble.at.step1=KILL", code=-signal.SIGKILL)
    train("saved", f"{DPO} model.name=sft {STOP}", code=143)
    train("unbroken", f"{DPO} model.name=sft {TROUBLE}")
    project.onward("resume", "sft", "duration=12")
    project.onward("clean", "sft", "--yes")
    assert "now gives another result" in project.onward("resume", "unsaved", code=2).text
    project.onward("resume", "saved")
    assert_same(project / "saved", project / "unbroken")

    project.train("other")
    assert (
        "not a model of transformers"
        in train("dpo", f"{DPO} model.name=other data.tokenizer=base", code=2).text
    )
    assert "kept no tokenizer" in train("dpo", f"{DPO} model.name=base data.tokenizer=other", code=2).text


@pytest.mark.slow
@ALSO
def test_a_sweep_stands_for_its_winner_and_a_child_serves_every_command(project, train):
    import peft

    train("sweep", f"-m {CHAT} model.name=base {ADDING} {LORA} seed=0,1")
    winner = min((project / "sweep").glob("run_*"), key=lambda run: record(run)["best"]["value"])
    project.onward("export", winner, "folder")
    project.onward("clean", "sweep", "--yes")
    train("child", f"{DPO} model.name=sweep {LORA} data.special_tokens=[]")
    project.onward("export", "child", "adapter", "--adapter")
    loaded = peft.PeftModel.from_pretrained(causal_lm(str(project / "folder")), project / "adapter").eval()
    shutil.rmtree(project / "sweep")
    ids = torch.tensor([[1, 263, 5]])
    torch.testing.assert_close(loaded(ids).logits, Run(project / "child").model()(ids).logits)
    project.onward("sample", "child", "--prompt", "1", "--tokens", "2")
    project.onward("predict", "child", "rows.jsonl", "task.predict_tokens=2")
    train("third", f'{CHAT} model.name=child {LORA} data.special_tokens=["<|more|>"]')
    assert Run(project / "third").tokenizer().encode("<|tool|><|more|>", False) == [264, 265]

    chats.write_chats(project / "labels.jsonl", [{"text": str(n), "label": "ab"[n % 2]} for n in range(30)])
    line = f"experiment=classify_text data.path=labels.jsonl {SHORT} {TROUBLE}"
    train("labels", f"{line} model.name=third +hooks.trouble.at.step3=TERM", code=143)
    project.onward("export", "third", "third_folder")
    train("by_folder", f"{line} model.name=third_folder")
    shutil.rmtree(project / "third")
    project.onward("resume", "labels")
    assert_same(project / "labels", project / "by_folder")


@pytest.mark.slow
@ALSO
@pytest.mark.parametrize(
    "words", ["strategy=ddp", f"strategy=fsdp memory.meta_init=true {LORA}", "strategy=fsdp"]
)
def test_two_ranks_start_from_a_run_and_resume_without_it(project, train, words):
    def ranks(run, more, code):
        for each in project.start_ranks(2, "train", f"run.dir={run}", *f"{DPO} {words} {more}".split()):
            each.wait(code)

    train("sft", f"{CHAT} model.name=base {ADDING} {LORA}")
    project.onward("export", "sft", "folder")
    ranks("theirs", f"model.name=folder {TROUBLE}", 0)
    ranks("ours", f"model.name=sft {STOP}", 143)
    (project / "sft").rename(project / "moved")
    ranks("ours", f"model.name=sft {STOP}", 0)
    same_weights(weights(project / "ours"), weights(project / "theirs"))
    assert curves(project / "ours") == curves(project / "theirs")
