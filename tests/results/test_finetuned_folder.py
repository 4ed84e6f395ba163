"""From a base to a folder: tokens that are added on the way, and the score at the end."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from onward import Data, InputError
from onward.checkpoint import huggingface
from onward.cli import arguments
from onward.cli.results import export
from onward.recipes.huggingface import causal_lm
from onward.recipes.next_token import NextToken
from onward.results.loading import SavedJob
from onward.run.directory import Run
from support import curves
from support.architectures import MORE, USUAL, save_tiny, tiny_config
from support.chats import byte_tokenizer, write_chats
from support.pretrained import save_tiny_gpt2
from support.training import fit

peft = pytest.importorskip("peft", reason="needs the hf extra")
transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

IDS = torch.randint(2, 256, (8, 9), generator=torch.Generator().manual_seed(0))
ADDED = ["<a>", "<b>", "<c>"]  # ids 262 to 264


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def train(model, ids=IDS, run="run", tokenizer=None, **settings):
    rows = [(each[:-1], each[1:]) for each in ids]
    data = Data(rows[:4], rows[4:], info={"tokenizer": tokenizer} if tokenizer else {})
    fit(run, model, data, NextToken(0, chunk=5), **{"duration": 2, "eval": {"every": 2}, **settings})
    return pytest.approx(curves(run)["val/loss"][2], rel=1e-5)


def exported(*words):
    export(arguments.parse(["export", *words]))


def score(model, ids=IDS):
    return model(ids[4:], labels=ids[4:]).loss.item()


def extended():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "family",
    [
        each if each in ("gemma3", "mixtral") else pytest.param(each, marks=pytest.mark.slow)
        for each in [*USUAL, *MORE[::3]]
    ],
)
def test_the_folder_s_own_loss_is_the_run_s_score(family, rank):
    Auto.from_pretrained(save_tiny("base", family), dtype=torch.bfloat16).save_pretrained("base")
    targets = ["in_proj"] if "mamba" in family else "all-linear"
    expected = train(causal_lm("base", lora_rank=rank, lora_targets=targets))
    assert score(Auto.from_pretrained("base", dtype=torch.float32)) != expected
    exported("run", "out")
    model, report = Auto.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert score(model) == expected
    assert getattr(model.config.get_text_config(), "use_cache", True)


@pytest.mark.parametrize(
    ("family", "rows", "tied", "rank"),
    [
        ("llama", 262, False, 0),
        ("llama", 262, False, 2),
        ("llama", 263, True, 2),
        ("llama", 272, False, 2),
        ("gemma3_text", 262, True, 2),
        ("gemma3", 262, True, 2),
        ("phi", 262, False, 2),
    ],
)
def test_added_tokens_get_rows_that_train_and_are_exported(family, rows, tied, rank):
    byte_tokenizer().save_pretrained(save_tiny("base", family, vocab_size=rows, tie_word_embeddings=tied))
    ids = IDS.clone()
    ids[:, 3:6] = torch.tensor([262, 263, 264])
    torch.manual_seed(0)
    start = causal_lm("base", vocab_size=265)
    torch.manual_seed(0)
    model = causal_lm("base", lora_rank=rank, vocab_size=265, tokenizer=extended())
    expected = train(model, ids, tokenizer=extended())
    exported("run", "out")
    out = Auto.from_pretrained("out")
    assert score(out, ids) == expected
    assert (out.config.get_text_config().vocab_size, out.config.tie_word_embeddings) == (max(rows, 265), tied)
    assert transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids(ADDED) == [262, 263, 264]
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(out, table)().weight - getattr(start, table)().weight).abs().amax(1) > 1e-3
        assert moved[262:265].all()
        assert moved[:262].any() == (not rank)
    if rank:
        exported("run", "adapter", "--adapter")
        assert score(peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), ids) == expected


@pytest.mark.parametrize(
    ("tables", "tied"),
    [
        (["embed_tokens", "lm_head"], True),
        (["embed_tokens"], False),
        (["lm_head"], False),
    ],
)
def test_an_adapter_on_the_embeddings_trains_added_tokens_itself(tables, tied):
    byte_tokenizer().save_pretrained(save_tiny("base", "llama", tie_word_embeddings=tied))
    ids = IDS.clone()
    ids[:, 3:6] = torch.tensor([262, 263, 264])
    model = causal_lm("base", lora_rank=2, lora_targets=tables, vocab_size=265, tokenizer=extended())
    start = model.get_base_model().lm_head.weight.clone(), model.get_input_embeddings()(ids).detach()
    expected = train(model, ids, tokenizer=extended())
    exported("run", "out")
    out = Auto.from_pretrained("out")
    assert score(out, ids) == expected
    assert (out.lm_head.weight != start[0])[262:].any(1).all()
    assert (out.get_input_embeddings()(ids) != start[1])[:, 3:6].any(2).all()
    if tied:
        with pytest.raises(InputError, match="Name both"):
            causal_lm("base", lora_rank=2, lora_targets="lm_head", vocab_size=265, tokenizer=extended())


def test_another_vocabulary_is_not_taken_for_added_tokens():
    with pytest.raises(InputError, match=r"Leave out data\.tokenizer"):
        causal_lm(save_tiny_gpt2("base"), vocab_size=265, tokenizer=extended())
    with pytest.raises(InputError, match="seem to be another tokenizer's"):
        causal_lm("base", vocab_size=265)


def test_init_path_grows_the_embeddings_of_a_run_with_fewer_tokens():
    byte_tokenizer().save_pretrained(save_tiny("base", "llama", vocab_size=262))
    first = causal_lm("base")
    train(first, tokenizer=byte_tokenizer())
    second = causal_lm("base", vocab_size=265, tokenizer=extended())
    train(second, run="second", tokenizer=extended(), init={"path": "run"}, lr=0.0)
    for ours, theirs in zip(second.parameters(), first.parameters(), strict=True):
        assert torch.equal(ours[: len(theirs)], theirs)
    torch.testing.assert_close(second.lm_head.weight[-1], first.lm_head.weight.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_tokenizer_beside_init_path_is_used_or_refused_and_later_stages_keep_it(project, rank):
    byte_tokenizer().save_pretrained(save_tiny(project / "base", "llama", vocab_size=262))
    extended().save_pretrained(project / "more")
    save_tiny_gpt2(project / "other")
    write_chats(project / "chats.jsonl", [{"prompt": f"Q{n}", "completion": "<c>!"} for n in range(10)])
    job = ["train", "experiment=finetune_chat", "model.name=base", "data.path=chats.jsonl", "data.context=32"]
    job += ["duration=2", "lr=1e-2", "task.sample_tokens=0", "mlflow.live=false", f"model.lora_rank={rank}"]
    project.onward(*job, "run.dir=one")
    project.onward(*job, "run.dir=two", "init.path=one", "data.tokenizer=more")
    project.onward(*job, "run.dir=three", "init.path=two", "eval.at_start=true")
    assert curves(project / "three")["val/loss"][0] == curves(project / "two")["val/loss"][2]
    project.onward("eval", "three")
    project.onward("export", "three", "out")
    assert Auto.from_pretrained(project / "out").config.vocab_size == 265
    other = ["data.tokenizer=other", "data.template=more", "data.val_fraction=0", "data.context=64"]
    assert "another vocabulary" in project.onward(*job, *other, "run.dir=four", "init.path=one", code=2).err

    checkpoint = Run(project / "three").checkpoints.latest()
    assert huggingface.new_token_ids(checkpoint) == ([262, 263, 264] if rank else None)
    (project / "base/tokenizer.json").unlink()  # the checkpoint knows which tokens are new
    assert score(SavedJob(checkpoint).load_model()) == pytest.approx(
        score(Auto.from_pretrained(project / "out"))
    )


@pytest.mark.parametrize("base", ["base", "first"])
@pytest.mark.parametrize(("lr", "warned"), [(1e-5, True), (0.1, False)])
def test_a_full_fine_tune_says_when_rounding_undoes_it(base, lr, warned, caplog):
    Auto.from_pretrained(save_tiny("base", "llama"), dtype=torch.bfloat16).save_pretrained("base")
    if base == "first":
        train(causal_lm("base"), run=base, lr=1e-12)
    train(causal_lm(base), lr=lr)
    exported("run", "out", "--dtype", "bfloat16")
    assert ("Leaving out --dtype loses nothing" in caplog.text) == warned
    assert "not at hand" not in caplog.text


def test_an_adapter_whose_base_is_out_of_reach_is_refused():
    train(causal_lm(save_tiny("base", "llama"), lora_rank=2))
    Path("base").rename("moved")
    with pytest.raises(InputError, match="cannot be checked against its base"):
        exported("run", "out", "--adapter")


SUBCLASSES = """
from transformers import LlamaForCausalLM

class Same(LlamaForCausalLM):
    def forward(self, ids, **options):
        return super().forward(ids, **options)

class Other(LlamaForCausalLM):
    def forward(self, ids, **options):
        return super().forward(ids + 1, **options)
"""


@pytest.mark.parametrize("module", ["own_classes", "__main__"])
def test_a_class_that_computes_something_else_is_refused(module, monkeypatch):
    holder = type(sys)(module)
    holder.__file__ = __file__  # transformers reads the source of a model's class
    exec(SUBCLASSES, vars(holder))
    monkeypatch.setitem(sys.modules, "own_classes", holder)

    def task(model, batch):
        return F.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:])

    fit("other", holder.Other(tiny_config("llama")), Data(IDS), task, duration=1)
    with pytest.raises(InputError, match="which is another model"):
        exported("other", "out")
    if module != "__main__":
        fit("same", holder.Same(tiny_config("llama")), Data(IDS), task, duration=1)
        exported("same", "out")
        assert json.loads(Path("out/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
