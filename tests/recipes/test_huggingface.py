import contextvars
import json
import shutil
import sys

import pytest
import torch

from onward import Hook, InputError, Trainer
from onward.recipes.documents import documents
from onward.recipes.generation import generate
from onward.recipes.huggingface import causal_lm, shapes_only
from onward.recipes.next_token import NextToken
from support.pretrained import TEXTS, WORDS, save_tiny_gpt2

pytest.importorskip("peft", reason="needs the hf extra")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_gpt2(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return tmp_path / "notes.jsonl"


def test_a_padded_batch_has_the_loss_that_transformers_gives_each_document(tiny, notes):
    data, model = documents(notes, tiny, context=16), causal_lm(tiny).eval()
    loss = NextToken()(model, data.collate([data.train[n] for n in range(6)]))
    alone = [torch.tensor([[0, *map(WORDS.index, text.split()), 0]]) for text in TEXTS[:6]]
    assert loss.count == sum(ids.numel() - 1 for ids in alone)
    expected = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert loss.total.item() == pytest.approx(expected.item(), rel=1e-5)


def test_paragraphs_equal_records_and_long_ones_lose_no_target(tiny, notes, tmp_path):
    (tmp_path / "notes.txt").write_bytes("\r\n \r\n\r\n".join(TEXTS).encode("utf-16"))
    data = documents(notes, tiny, context=3, val_fraction=0)
    saved = data.info["tokenizer"].to_json()
    again = documents(tmp_path / "notes.txt", "no such model", 3, 0, tokenizer_json=saved)
    assert again.train.fingerprint == data.train.fingerprint
    inputs, targets = data.collate(list(data.train))
    assert inputs.size(1) == 3
    assert [WORDS[n] for n in targets[targets >= 0]] == " <end> ".join([*TEXTS, ""]).split()


def test_cached_generation_equals_the_uncached(tiny, notes):
    tokenizer, model = documents(notes, tiny).info["tokenizer"], causal_lm(tiny).eval()
    tokenizer.end = None
    drawn = []
    for candidate in (model, torch.nn.Sequential(model)):  # The wrapper hides the cache.
        torch.manual_seed(0)
        drawn.append(generate(candidate, tokenizer, "red and", tokens=30, temperature=2, context=16))
    assert drawn[0] == drawn[1]
    assert drawn[0].startswith("red and ")


def test_a_refusal_by_peft_gives_its_own_cause(tmp_path):
    pytest.importorskip("peft", minversion="0.22", reason="adapts fused experts")
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    transformers.MixtralConfig(**shape).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lora_dropout"):
        causal_lm(str(tmp_path), lora_rank=2, lora_dropout=0.1, pretrained=False)


def test_mistakes_are_refused(tiny, notes, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"model\.name=.* cannot be loaded"):
        causal_lm(str(tmp_path))
    with pytest.raises(InputError, match=r"choose from c_attn"):
        causal_lm(tiny, lora_rank=2, lora_targets=["q_proj"])
    with pytest.raises(InputError, match="meta_init"), torch.device("meta"):
        causal_lm(tiny, pretrained=False)
    causal_lm(tiny).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match=r"data\.tokenizer="):
        documents(notes, str(tmp_path / "bare"))
    notes.write_text('{"text": " "}\n')
    with pytest.raises(InputError, match="is empty"):
        documents(notes, tiny)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="hf extra"):
        causal_lm(tiny)


@pytest.mark.slow
def test_the_check_before_a_launch_finds_mistakes_without_reading_the_weights(project, tiny, notes):
    shutil.copytree(tiny, "hollow")
    (project / "hollow/model.safetensors").write_text("Reading this would fail.")
    job = ["train", "experiment=finetune_lm", f"data.path={notes}", f"data.tokenizer={tiny}", "-m"]
    job += ["model.name=hollow", "model.lora_rank=2", "launcher=slurm", "launcher.dry_run=true"]
    assert project.onward(*job, "components.a.match=*.lora_A.*").err == ""
    job.append("memory.meta_init=false,true")
    assert project.onward(*job).err == ""
    assert "memory.meta_init" in project.onward(*job, "model.pretrained=false", code=2).err


def test_the_layers_alone_are_those_of_the_loaded_model_and_mistakes_are_still_refused(tiny, tmp_path):
    def shapes(model):
        return {name: (each.shape, each.requires_grad) for name, each in model.named_parameters()}

    def layers(name, **options):
        context = contextvars.copy_context()
        context.run(shapes_only.set, True)
        with torch.device("meta"):
            return context.run(causal_lm, name, **options)

    for rank in (0, 2):
        assert shapes(layers(tiny, lora_rank=rank)) == shapes(causal_lm(tiny, lora_rank=rank))
    with pytest.raises(InputError, match="choose from c_attn"):
        layers(tiny, lora_rank=2, lora_targets="q_proj")
    with pytest.raises(InputError, match="cannot be loaded"):
        layers(str(tmp_path))
    shutil.copy(f"{tiny}/config.json", tmp_path)
    with pytest.raises(InputError, match="no file of weights"):
        layers(str(tmp_path))


@pytest.mark.slow
def test_a_user_s_own_call_of_from_pretrained_launches_unless_meta_init_is_set(project, tiny):
    (project / "own.py").write_text(
        "from transformers import GPT2LMHeadModel, logging\n"
        "logging.disable_progress_bar()\n"
        f"def model(): return GPT2LMHeadModel.from_pretrained({tiny!r})\n"
    )
    job = ["model._target_=own.model", "launcher=slurm", "launcher.dry_run=true", "-m"]
    refusal = project.train("unused", *job, "memory.meta_init=false,true", code=2).err
    assert "memory.meta_init would replace" in refusal
    assert len(refusal.splitlines()) == 1
    assert project.train("unused", *job, "components.a.match=transformer.h.0.*").err == ""


class Crash(Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.state.step == self.step:
            raise ZeroDivisionError


def test_lora_trains_only_its_adapters_and_resumes_exactly(tiny, notes, tmp_path):
    def fit(name, crash=None):
        torch.manual_seed(0)
        model, data = causal_lm(tiny, lora_rank=2, lora_dropout=0.1), documents(notes, tiny, 16, bucket=4)
        start = {key: value.clone() for key, value in model.state_dict().items()}
        place = {"run": {"dir": str(tmp_path / name)}, "mlflow": {"live": False}, "checkpoint": {"every": 3}}
        Trainer(
            model, data, NextToken(5), [Crash(crash)], duration=9, batch_size=4, device="cpu", **place
        ).fit()
        return start, model.state_dict()

    with pytest.raises(ZeroDivisionError):
        fit("broken", crash=5)
    start, end = fit("unbroken")
    assert all(torch.equal(start[key], end[key]) != ("lora_" in key) for key in end)
    torch.testing.assert_close(fit("broken")[1], end, rtol=0, atol=0)
    adapted, ids = causal_lm(tiny, lora_rank=2).eval(), torch.tensor([[0, 2, 3]])
    adapted.load_state_dict(end)
    expected = adapted(ids).logits
    torch.testing.assert_close(adapted.merge_and_unload()(ids).logits, expected, rtol=1e-4, atol=1e-4)


def finetune(project, name, notes, *overrides):
    """Fine-tune and export as the manual says. Returns the validation losses, and that of the export."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = project.path
    job = [
        "experiment=finetune_lm",
        f"model.name={name}",
        f"data.path={notes}",
        "data.context=16",
        *overrides,
    ]
    place = ["run.dir=out", "mlflow.live=false", "eval.at_start=true", "device=cpu"]
    project.onward("train", *job, *place)
    project.onward("export", "out", "tuned/model.safetensors")
    AutoConfig.from_pretrained(name).save_pretrained(folder / "tuned")
    model, report = AutoModelForCausalLM.from_pretrained(folder / "tuned", output_loading_info=True)
    assert not any(report.values())
    data = documents(notes, name, 16)
    loss = NextToken()(model, data.collate(list(data.val)))
    records = [
        json.loads(line)["metrics"] for line in (folder / "out/metrics.jsonl").read_text().splitlines()
    ]
    return [record["val/loss"] for record in records if "val/loss" in record], (
        loss.total / loss.count
    ).item()


def test_a_full_fine_tune_s_export_loads_with_from_pretrained(project, tiny, notes):
    losses, exported = finetune(project, tiny, notes, "lr=1e-2", "duration=5ep")
    assert exported == pytest.approx(losses[-1], rel=1e-5)
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.hub
def test_distilgpt2_learns_the_notes(project, notes):
    losses, exported = finetune(project, "distilbert/distilgpt2", notes, "duration=2ep", "eval.every=null")
    assert exported == pytest.approx(losses[-1], rel=1e-4)
    assert losses[-1] < losses[0] - 1
