"""An exported folder, loaded by Hugging Face's libraries alone, scores what the run did."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from onward import Data, InputError
from onward.cli import arguments
from onward.cli.results import export
from onward.hooks.ema import EMA
from onward.recipes.huggingface import causal_lm
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from support import curves
from support.pretrained import TEXTS, save_tiny_gpt2
from support.training import Calls, fit

peft = pytest.importorskip("peft", reason="needs the hf extra")
transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

IDS = torch.randint(7, (12, 8), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"


@pytest.fixture(autouse=True)
def base(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("onward.checkpoint.frozen._WORTH_A_FILE", 1)
    return save_tiny_gpt2("base")


def loss_of(model, ids):
    return nn.functional.cross_entropy(model(ids[:, :-1]).logits[:, -7:].float().transpose(1, 2), ids[:, 1:])


def train(model, hooks=(), tokenizer=None):
    data = Data(IDS[:8], IDS[8:], info={"tokenizer": tokenizer} if tokenizer else {})
    fit("run", model.train(), data, loss_of, hooks, duration=4, lr=0.05, eval={"every": 4})
    return pytest.approx(curves("run")["val/loss"][4], rel=1e-5)


def exported(*words):
    export(arguments.parse(["export", *words]))


def score(folder):
    if Path(folder, "adapter_config.json").exists():
        name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        model = peft.PeftModel.from_pretrained(Auto.from_pretrained(name), folder)
    else:
        model, report = Auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    return loss_of(model, IDS[8:]).item()


def adapted(**settings):
    settings = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, **settings}
    return peft.get_peft_model(Auto.from_pretrained("base"), peft.LoraConfig(**settings))


def injected():
    model = Auto.from_pretrained("base")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True))
    return model


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = causal_lm("base", lora_rank=2)

    def forward(self, ids):
        return self.inner(ids)


MODELS = {
    "its own alpha": lambda: causal_lm("base", lora_rank=2, lora_alpha=13),
    "a tied head": lambda: causal_lm("base", lora_rank=2, lora_targets=["c_fc", "lm_head"]),
    "tied embeddings": lambda: causal_lm("base", lora_rank=2, lora_targets=["wte"]),
    "a saved head": lambda: adapted(modules_to_save=["lm_head"], bias="all"),
    "DoRA": lambda: adapted(use_dora=True, use_rslora=True, rank_pattern={"h.0.attn.c_attn": 3}),
    "injected": injected,
    "wrapped": Wrapper,
}


@pytest.mark.parametrize("kind", MODELS)
def test_merged_or_as_an_adapter_it_scores_what_the_averaged_weights_did(kind):
    expected = train(MODELS[kind](), [EMA()])
    assert score("base") != expected
    exported("run", "adapter", "--adapter")
    assert score("adapter") == expected
    shutil.move("run", "moved")
    shutil.rmtree("base")
    exported("moved", "merged")
    assert score("merged") == expected
    config = transformers.AutoConfig.from_pretrained("merged")
    assert config.use_cache and config.tie_word_embeddings == ("head" not in kind and "tied" not in kind)


def test_a_prompt_is_an_adapter_that_cannot_be_merged():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    expected = train(peft.get_peft_model(Auto.from_pretrained("base"), settings))
    with pytest.raises(InputError, match="Add --adapter"):
        exported("run", "out")
    exported("run", "out", "--adapter")
    assert score("out") == expected


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"lora_rank": 2, "dtype": "bfloat16"}])
def test_it_is_rounded_only_on_request_and_has_the_run_s_own_template(settings):
    Auto.from_pretrained("base", dtype=torch.bfloat16).save_pretrained("half")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", eos_token="and")
    tokenizer.chat_template = TEMPLATE
    expected = train(causal_lm("half", **settings), tokenizer=tokenizer).expected
    shutil.rmtree("half")
    exported("run", "whole")
    assert {each.dtype for each in Auto.from_pretrained("whole").parameters()} == {torch.float32}
    assert score("whole") == pytest.approx(expected, rel=1e-3 if "dtype" in settings else 1e-5)
    os.mkdir("out")
    exported("run", "out", "--dtype", "bfloat16")
    model = Auto.from_pretrained("out")
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert score("out") == pytest.approx(expected, rel=0.02)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1


def test_a_config_written_for_another_tokenizer_does_not_stop_generation_at_a_word():
    words = {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 4}
    transformers.AutoConfig.from_pretrained("base", **words).save_pretrained("shape")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    expected = train(causal_lm("shape/config.json"), tokenizer=tokenizer)
    exported("run", "out")
    assert score("out") == expected
    model = Auto.from_pretrained("out")
    assert [getattr(model.generation_config, key) for key in words] == [0, 0, 0]
    assert model.config.bos_token_id == model.config.eos_token_id == 0


def test_a_merge_is_rounded_once_and_says_when_that_undoes_the_adapter(caplog):
    Auto.from_pretrained("base", dtype=torch.bfloat16).save_pretrained("half")
    model = causal_lm("half", lora_rank=2)
    fit("run", model, Data(IDS), loss_of, duration=2, lr=1e-4)
    exported("run", "out", "--dtype", "bfloat16")
    assert "--adapter loses nothing" in caplog.text
    expected = model.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(Auto.from_pretrained("out").state_dict(), expected, rtol=0, atol=0)


def test_an_adapter_is_refused_when_the_base_has_changed_under_it():
    def nudge(trainer):
        trainer.model.transformer.ln_f.weight.data.add_(0.1)

    expected = train(adapted(), [Calls(after_step=nudge)])
    with pytest.raises(InputError, match=r"ln_f\.weight is not what"):
        exported("run", "out", "--adapter")
    exported("run", "out")
    assert score("out") == expected


def test_what_a_folder_cannot_hold_is_refused_with_the_cure():
    extended = Auto.from_pretrained("base")
    extended.value_head = nn.Linear(8, 1)
    wrapper = Wrapper()
    wrapper.value_head = nn.Linear(8, 1)
    for model in (None, extended, wrapper):
        train(model) if model else fit("run")
        with pytest.raises(InputError, match=r"onward export RUN model\.safetensors"):
            exported("run", "out")
        shutil.rmtree("run")
    assert os.listdir() == ["base"]


def test_nothing_is_destroyed_and_nothing_half_written_is_left(monkeypatch):
    train(causal_lm("base"))
    Path("notes").write_text("mine")
    before = sorted(Path().rglob("*"))
    for words, cure in [
        (["base"], "new or empty"),
        (["notes"], "is a file"),
        (["notes/out"], "cannot be written"),
        (["out.pt"], "model.safetensors"),
        (["run/checkpoints/step_00000009"], "must not change"),
        (["out", "--adapter"], "no adapter"),
        (["out.safetensors", "--adapter"], "folder"),
        (["out", "--ema"], "no averaged"),
    ]:
        with pytest.raises(InputError, match=cure):
            exported("run", *words)

    def fill_the_disk(*_, **__):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(transformers.GenerationConfig, "save_pretrained", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        exported("run", "out")
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_a_run_without_a_description_as_release_1_wrote_them_is_built_from_its_config(project):
    from onward.recipes.documents import documents
    from onward.recipes.next_token import NextToken

    base = save_tiny_gpt2(project / "base")
    (project / "notes.txt").write_text("\n\n".join(TEXTS))
    job = ["experiment=finetune_lm", "model.name=base", "data.path=notes.txt", "data.context=16", "lr=0.05"]
    project.onward(
        "train", *job, "model.lora_rank=2", "model.lora_alpha=7", "run.dir=run", "mlflow.live=false"
    )
    run = Run(project / "run")
    checkpoint = Checkpoint.read(run.checkpoints.latest().path.rename(run.checkpoints.staging(0, "test")))
    del checkpoint.files["huggingface.json"]
    run.checkpoints.commit(checkpoint)
    project.onward("export", "run", "out")
    data = documents(project / "notes.txt", base, 16)
    loss = NextToken()(Auto.from_pretrained(project / "out"), data.collate(list(data.val)))
    assert (loss.total / loss.count).item() == pytest.approx(
        curves(run.path)["val/loss"][checkpoint.step], rel=1e-5
    )
    assert json.loads((project / "out/tokenizer_config.json").read_text())["eos_token"] == "<end>"
