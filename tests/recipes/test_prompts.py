"""Every way to get text from a run gives what transformers does with the exported folder."""

import json
import os
import re
import string
import sys
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from onward import InputError
from onward.cli import arguments
from onward.cli.results import export, predict, sample
from onward.job.packaging import folder, serving
from onward.recipes.documents import documents
from onward.recipes.generation import Prompt, complete
from onward.recipes.gpt import GPT
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.chat import chat
from onward.recipes.lm.corpus import corpus
from onward.recipes.next_token import NextToken
from onward.recipes.prompts import prompts
from onward.run.directory import Run
from support.chats import SPECIAL, TEMPLATE, byte_tokenizer, tiny_model, turns, write_chats
from support.training import fit

transformers = pytest.importorskip("transformers", reason="needs the hf extra")

slow = pytest.mark.slow
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"properties": {}}}}
]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}],
}
OPTIONS = {"enable_thinking": False, "reasoning_effort": "low"}
RECORDS = [
    {"prompt": "Hi", "completion": "Ho"},
    {"system": "Be brief.", "prompt": " Why? ", "completion": "So"},
    {"messages": turns("a", "b", "c", "d"), "chat_template_kwargs": OPTIONS},
    {"messages": [*turns("a"), CALL, {"role": "tool", "content": "7"}, *turns("", "7")[1:]], "tools": TOOLS},
]
ASKED = [
    (turns("Hi"), {}),
    (turns(" Why? ", system="Be brief."), {}),
    (turns("a", "b", "c"), OPTIONS),
    (RECORDS[3]["messages"][:-1], {"tools": TOOLS}),
]
LAYERS = {"num_hidden_layers": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {**LAYERS, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {**LAYERS, "layer_types": ["conv", "full_attention"]},
    "jamba": {**LAYERS, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {
        **LAYERS,
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
    },
    "mamba": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "gpt_oss": {**LAYERS, **EXPERTS, "num_local_experts": 4, "sliding_window": 4},
}


@pytest.fixture(autouse=True)
def _commands_leave_no_trace(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def template_of(name):
    if (spec := find_spec("trl")) is None:
        pytest.skip("needs trl")
    return Path(spec.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def save_base(family="llama", template=TEMPLATE, start=True, **options):
    """Its tokenizer drops a text's first space, as SentencePiece does. Its generation config is an awkward one."""
    import tokenizers

    pieces = [*string.printable.replace(" ", ""), "▁", *("▁" + each for each in string.ascii_letters)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    marks = [
        "<s>",
        "</s>",
        "<|user|>",
        "<|assistant|>",
        "<think>",
        "</think>",
        *re.findall(SPECIAL, template),
    ]
    backend.add_special_tokens([*dict.fromkeys(marks), *(f"<|spare{n}|>" for n in range(24))])
    first = backend.token_to_id("<s>")
    if start:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", first)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained("base")
    shape = {"vocab_size": len(tokenizer) + 40, "max_position_embeddings": 4096, "initializer_range": 0.5}
    shape["tie_word_embeddings"] = False  # or a random model repeats its last token
    model = tiny_model(
        family, **{**shape, **FAMILIES[family], **options}, bos_token_id=first, eos_token_id=first + 1
    )
    ends = [first + 1, *range(len(tokenizer) - 8, len(tokenizer))]
    model.generation_config.update(
        eos_token_id=ends, do_sample=True, repetition_penalty=3.0, min_new_tokens=9
    )
    model.save_pretrained("base")
    return tokenizer


def train(project, *words):
    quiet = ("task.sample_tokens=0", "mlflow.live=false", "device=cpu")
    project.onward("train", *words, "model.name=base", "duration=1", *quiet, "run.dir=run")


def command(function, *words):
    assert function(arguments.parse([function.__name__, *words])) == 0


def predicted(*words):
    command(predict, "run", "out.jsonl", "task.predict_tokens=24", *words)
    return list(map(json.loads, Path("out.jsonl").read_text().splitlines()))


def sampled(capsys, *words):
    capsys.readouterr()
    command(sample, "run", "--temperature=0", "--tokens=24", *words)
    return capsys.readouterr().out.removesuffix("\n")


def logged():
    run, here = Run("run"), Path.cwd()
    (here / "logged").mkdir()
    folder.write(run, run.checkpoints.all()[-1].path.absolute(), here / "logged")
    os.chdir(here)
    return serving.Model(here / "logged/checkpoint")


def exported():
    command(export, "run", "out")
    return transformers.AutoModelForCausalLM.from_pretrained(
        "out"
    ), transformers.AutoTokenizer.from_pretrained("out")


def generated(model, ids):
    given = torch.tensor([ids])
    drawn = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=24, do_sample=False)
    drawn = drawn[0, len(ids) :].tolist()
    return (drawn[:-1], "stop") if drawn[-1] in model.generation_config.eos_token_id else (drawn, "length")


@pytest.mark.parametrize(
    ("family", "template", "more"),
    [
        ("llama", "qwen3", ""),
        pytest.param("mistral", "llama3_2", "precision=bf16", marks=slow),
        pytest.param("gpt_oss", "gptoss", "", marks=slow),
        pytest.param("lfm2", "qwen2_5", "model.lora_rank=2", marks=slow),
        pytest.param("qwen3_moe", "glm4moe", "", marks=slow),
    ],
)
def test_every_way_gives_the_reply_of_the_exported_folder(project, capsys, family, template, more):
    save_base(family, template_of(template))
    write_chats(Path("a.jsonl"), RECORDS)
    job = ("experiment=finetune_chat", "data.path=a.jsonl", "data.context=2048", "data.val_fraction=0")
    train(project, *job, *more.split())
    model, tokenizer = exported()
    expected = []
    for messages, options in ASKED:
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
        drawn, reason = generated(model, ids)
        expected.append({"text": tokenizer.decode(drawn), "finish_reason": reason})
    texts = [each["text"] for each in expected]
    for words in (["--split=train"], ["data=prompts", "data.path=a.jsonl"]):
        assert [{name: row[name] for name in expected[0]} for row in predicted(*words)] == expected
    assert sampled(capsys, "--prompt=Hi") == texts[0]
    assert sampled(capsys, "--prompt= Why? ", "--system=Be brief.") == texts[1]
    served = logged()
    params = {"tokens": 24}
    assert served.predict(RECORDS, {**params, "finish_reason": True}) == expected
    assert served.predict(pd.DataFrame(RECORDS), params) == texts
    # As MLflow's server hands them over.
    assert served.predict([{key: np.array(each) for key, each in RECORDS[3].items()}], params) == texts[3:]
    assert (
        served.predict({"prompt": np.array([" Why? "] * 2), "system": "Be brief."}, params) == texts[1:2] * 2
    )
    assert served.predict(np.array([ASKED[1][0]]), params) == served.predict(RECORDS[1], params) == texts[1:2]
    assert served.predict("Hi", params) == served.predict(ASKED[0][0], params) == texts[:1]


@slow
@pytest.mark.parametrize(("family", "start"), [("gemma3_text", True), ("gpt2", False)])
def test_every_way_continues_a_text_as_the_exported_folder_does(project, capsys, family, start):
    save_base(family, start=start)
    texts = ["  def f(x):", "The", "A text that is longer than the context ", *string.ascii_letters[:12]]
    write_chats(Path("a.jsonl"), [{"text": each} for each in texts])
    Path("a.txt").write_text("\n".join(texts))
    train(project, "experiment=finetune_lm", "data.path=a.jsonl", "data.context=8", "data.val_fraction=0")
    model, tokenizer = exported()
    expected = []
    for text in texts:
        ids = tokenizer(text)["input_ids"]
        expected.append(tokenizer.decode(ids + generated(model, ids)[0]).removeprefix(tokenizer.decode(ids)))
    assert any(each.startswith(" ") for each in expected) and any("<|" in each for each in expected)
    for words in (["--split=train"], ["data=prompts", "data.path=a.txt"]):
        rows = predicted(*words)
        assert [(row["prompt"], row["text"]) for row in rows] == list(zip(texts, expected, strict=True))
    assert sampled(capsys, f"--prompt={texts[2]}") == texts[2] + expected[2]
    assert logged().predict(texts, {"tokens": 24}) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_those_of_the_models_own_generate(family):
    model = tiny_model(family, **FAMILIES[family], initializer_range=0.5, eos_token_id=None).eval()
    ids = list(range(10, 17))
    expected = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, 7:].tolist()
    assert complete(model, range(264), Prompt(ids), tokens=12, context=8).ids == expected


@slow
@pytest.mark.parametrize(("ends_turns", "chatting"), [("{{ eos_token }}", True), ("<|over|>", False)])
def test_after_ones_own_data_a_text_is_a_question_to_a_chat_model_alone(
    project, capsys, ends_turns, chatting
):
    save_base(template=TEMPLATE.replace("<|over|>", ends_turns))
    (project / "own.py").write_text(
        "import onward, torch, transformers\n"
        "def data():\n"
        "    tokenizer = transformers.AutoTokenizer.from_pretrained('base')\n"
        "    return onward.Data([(torch.arange(4), torch.arange(4))] * 4, info={'tokenizer': tokenizer})\n"
    )
    train(project, "model=causal_lm", "data._target_=own.data")
    write_chats(Path("a.jsonl"), [{"prompt": "Hi"}, turns("Hi")])
    words = ("data=prompts", "data.path=a.jsonl")
    text, turn = (row["text"] for row in predicted(*words))
    assert (text == turn) == chatting
    assert sampled(capsys, "--prompt=Hi") == "Hi" * (not chatting) + text
    assert logged().predict(["Hi"], {"tokens": 24}) == [text]
    assert predicted(*words, "data.chat=true")[0]["text"] == turn


def saved_tokenizer(template=TEMPLATE, chatting=True):
    byte_tokenizer(template).save_pretrained("tokenizer")
    tokenizer = pretrained_tokenizer("name", "tokenizer")
    tokenizer.chat = chatting
    return tokenizer.to_json()


def test_a_prompt_is_read_from_every_layout_of_a_chat():
    asked = turns("Q", system="S")
    records = [
        {"system": "S", "prompt": "Q"},
        {"prompt": asked, "completion": turns("", "A")[1:]},
        {"prompt": json.dumps(asked)},
        {"prompt": "Only its first turn", "messages": [*asked, *turns("", "A")[1:]]},
        {"conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}]},
        {"system": "S", "instruction": "Q", "input": "", "output": "A"},
    ]
    data = prompts(write_chats(Path("a.jsonl"), records), tokenizer_json=saved_tokenizer())
    expected = byte_tokenizer().apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert [data.test[index].tolist() for index in (5, 0, 1, 2, 3, 4)] == [expected] * 6
    with pytest.raises(InputError, match=r'Line 2 of a.jsonl has no "prompt"'):
        prompts(write_chats(Path("a.jsonl"), [records[0], {"q": "Q"}]), tokenizer_json=saved_tokenizer())


def test_prompts_are_not_held_in_memory():
    saved = saved_tokenizer(chatting=False)
    peaks = []
    for count in (4, 12):
        Path("a.txt").write_text(("word " * 200 + "\n") * 100 * count)
        tracemalloc.start()
        data = prompts("a.txt", tokenizer_json=saved)
        assert len(data.test[-1]) == 1001
        peaks.append(tracemalloc.get_traced_memory())
        tracemalloc.stop()
    assert peaks[1][0] < peaks[0][0] + 400_000


def test_a_long_text_is_one_prompt():
    Path("a.txt").write_text("word\n" * 120_000)
    assert len(prompts("a.txt", document="file", tokenizer_json=saved_tokenizer(chatting=False)).test) == 1


def test_each_chat_has_a_whole_row_under_its_own_index():
    template = template_of("qwen3")
    tokenizer = byte_tokenizer(template)
    tokenizer.save_pretrained("base")
    thinking = {"role": "assistant", "content": "A", "reasoning_content": "hm"}
    tests = [
        turns("x" * 150, "first"),
        turns("Q"),
        turns("Q", " third " * 30),
        [*turns("Q"), CALL],
        [*turns("Q"), thinking],
    ]
    pairs = [turns("x" * 150, "lost"), *(turns(f"Q{n}", f"A{n}") for n in range(1, 20))]
    data = chat(
        write_chats(Path("a.jsonl"), pairs), "base", 128, 0.3, test_path=write_chats(Path("t.jsonl"), tests)
    )
    trainer = fit(
        "run", tiny_model(vocab_size=300), data, NextToken(0, predict_tokens=1), duration=1, batch_size=2
    )
    rows = trainer.predict("test")
    assert [row["index"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["reference"] for row in rows[:3]] == ["first", "", " third " * 30]
    assert rows[3]["reference"].endswith('<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>')
    assert rows[4]["reference"] == "<think>\nhm\n</think>\n\nA"
    for row, messages in zip(rows, tests, strict=True):
        assert row["prompt"] == tokenizer.apply_chat_template(
            messages[:1], add_generation_prompt=True, tokenize=False
        )
    held, trained = trainer.predict("val"), trainer.predict("train")
    assert held and sorted(row["index"] for row in held + trained) == list(range(20))
    assert all(row["reference"] == pairs[row["index"]][1]["content"] for row in held + trained)


def test_each_document_has_a_whole_row_under_its_own_index():
    byte_tokenizer().save_pretrained("base")
    texts = ["a" * 20, "", " b ", "c" * 30, "d", " ", "e"]
    path = write_chats(Path("a.jsonl"), [{"text": each} for each in texts])
    data = documents(
        path, "base", 8, 0.2, test_path=write_chats(Path("t.jsonl"), [{"text": each} for each in texts])
    )
    trainer = fit("run", tiny_model(), data, NextToken(0, predict_tokens=1), duration=1, batch_size=2)
    numbered = list(enumerate(texts))
    for split, expected in {"train": numbered[:4], "val": numbered[4:], "test": numbered}.items():
        assert [(row["index"], row["prompt"]) for row in trainer.predict(split)] == expected


def test_a_corpus_has_a_row_for_each_document_that_is_held_out():
    byte_tokenizer().save_pretrained("base")
    texts = [f"text {n}" for n in range(20)]
    paths = [write_chats(Path(name), [{"text": each} for each in texts]) for name in ("a.jsonl", "t.jsonl")]
    data = corpus({"web": {"path": paths[0], "test_path": paths[1]}}, "base", 32, 0.3, cache="cache")
    trainer = fit("run", tiny_model(), data, NextToken(0, predict_tokens=1), duration=1, batch_size=2)
    assert [row["prompt"] for row in trainer.predict("test")] == texts
    packs = [data.collate([row])[0] for row in data.val["web"]]
    held = re.findall(r"text \d+", "".join(byte_tokenizer().decode(each[0]) for each in packs))
    rows = trainer.predict("val")
    assert sorted(row["prompt"] for row in rows) == sorted(held)
    assert all(row["prompt"] == texts[row["index"]] for row in rows)
    with pytest.raises(InputError, match="data=prompts"):
        trainer.predict("train")


@pytest.mark.parametrize("own", [False, True])
def test_a_prompt_that_does_not_fit_is_refused_before_any_is_answered(own):
    model = GPT(262, 16, 1, 1, 8) if own else tiny_model("gpt2", max_position_embeddings=16)
    write_chats(Path("a.jsonl"), [{"text": "x" * length} for length in (1, 13, 16)])
    data = prompts("a.jsonl", tokenizer_json=saved_tokenizer(chatting=own))
    with pytest.raises(InputError, match=r"Line 3 of a.jsonl has \d+ tokens, and the model takes 16"):
        NextToken().predict(model, data.collate(data.test.__getitems__([0])))


def test_a_model_that_slides_continues_a_long_text_from_its_end_and_says_so(project, capsys, caplog):
    train_on_letters(project)
    text = "gfedcba abcdefg"
    Path("a.txt").write_text(f"{text[-8:]}\n{text}\n")
    short, long = predicted("data=prompts", "data.path=a.txt", "batch_size=1")
    assert (long["prompt"], long["text"]) == (text, short["text"])
    said = capsys.readouterr().err + caplog.text
    assert "Prompt 2 of a.txt has 15 tokens, so the model continues its last 8" in said
    assert project.onward("sample", "run", "--temperature=0", "--tokens=24", f"--prompt={text}").out == (
        f"{text}{short['text']}\n"
    )
    assert logged().predict([text], {"tokens": 24}) == [short["text"]]


HALF_ONLY = """
import torch
from onward.recipes.gpt import GPT

class Model(GPT):
    def forward(self, tokens):
        with open("rows.txt", "a") as file:
            print(len(tokens), file=file)
        logits = super().forward(tokens)
        assert logits.dtype == torch.bfloat16  # as flash-attn does
        return logits
"""


def train_on_letters(project, *words):
    Path("abc.txt").write_text("abcdefg " * 200)
    small = ("model.layers=1", "model.width=16", "model.heads=1", "data.context=8", "task.sample_tokens=0")
    job = ("data.path=abc.txt", "duration=1", "batch_size=2", "eval.batches=1", "mlflow.live=false")
    project.onward("train", *small, *job, *words, "run.dir=run")


def test_every_way_computes_in_the_runs_precision_and_predict_takes_many_prompts(project):
    (project / "half_only.py").write_text(HALF_ONLY.replace("rows.txt", str(project / "rows.txt")))
    hook = ("hooks=[samples]", "hooks.samples.tokens=2")
    train_on_letters(project, "model._target_=half_only.Model", "precision=bf16", *hook)
    Path("a.txt").write_text("abc\nbcd\n" * 20)  # neighbours that are alike would be read once
    words = ("data=prompts", "data.path=a.txt", "task.predict_tokens=1")
    for more, sizes in (((), "32 8"), (("batch_size=15",), "15 15 10")):
        Path("rows.txt").unlink()
        project.onward("predict", "run", "out.jsonl", *words, *more)
        assert Path("rows.txt").read_text().split() == sizes.split()
    (text,) = {json.loads(line)["text"] for line in Path("out.jsonl").read_text().splitlines()[::2]}
    assert (
        project.onward("sample", "run", "--temperature=0", "--tokens=1", "--prompt=abc").out == f"abc{text}\n"
    )
    served = logged()
    assert served.predict(["abc"], {"tokens": 1}) == [text]
    assert served.predict(np.array([[1, 2]])).dtype == np.float32


@slow
def test_in_float64_the_text_is_the_same_at_any_batch_size_and_on_any_ranks(project):
    train_on_letters(project, "precision=fp64", "model.init_std=1", "model.tied=false")
    Path("a.txt").write_text("".join(f"{'gfedcbaabcdefg'[n // 3 : n + 1]}\n" for n in range(14)))
    words = ("data=prompts", "data.path=a.txt", "task.predict_tokens=4")
    ways = (
        "batch_size=1",
        "",
        "launcher.ranks=2 batch_size=6",
        "launcher.ranks=2 batch_size=8 strategy=fsdp",
    )
    files = []
    for way in ways:
        project.onward("predict", "run", "out.jsonl", *words, *way.split())
        files.append(Path("out.jsonl").read_text())
    assert len({json.loads(line)["text"] for line in files[0].splitlines()}) > 4
    assert files == files[:1] * 4


@slow
def test_an_adapter_has_the_generation_config_that_gives_the_reply_of_predict(project):
    import peft

    tokenizer = save_base()
    write_chats(Path("a.jsonl"), RECORDS[:1])
    train(
        project, "experiment=finetune_chat", "data.path=a.jsonl", "data.val_fraction=0", "model.lora_rank=2"
    )
    command(export, "run", "out", "--adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("out")
    model.generation_config = transformers.GenerationConfig.from_pretrained("out")
    ids = tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(generated(model, ids)[0]) == predicted("--split=train")[0]["text"]


def test_a_completion_says_why_it_ended():
    model = tiny_model("gpt2", max_position_embeddings=16).eval()
    short = complete(model, range(264), Prompt([1] * 14), tokens=2)
    full = complete(model, range(264), Prompt([1] * 14), tokens=9)
    ended = complete(model, range(264), Prompt([1] * 14, short.ids[:1]), tokens=9)
    reasons = [(len(each.ids), each.finish_reason) for each in (short, full, ended)]
    assert reasons == [(2, "length"), (3, "context"), (0, "stop")]


def test_a_file_of_prompts_that_changes_is_refused():
    Path("a.txt").write_text("a\nb\n")
    data = prompts("a.txt", tokenizer_json=saved_tokenizer(chatting=False))
    Path("a.txt").write_text("a\n")
    with pytest.raises(InputError, match="changed while"):
        data.test[1]


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_and_workers_answer_prompts_in_order(project, strategy):
    save_base()
    write_chats(Path("a.jsonl"), [{"prompt": f"Q{n} " * n, "completion": "A"} for n in range(1, 12)])
    train(project, "experiment=finetune_chat", "data.path=a.jsonl", "data.val_fraction=0", "batch_size=4")
    words = ("data=prompts", "data.path=a.jsonl", "task.predict_tokens=24")
    more = ("launcher.ranks=2", f"strategy={strategy}", "workers=2", "micro_batch_size=1")
    project.onward("predict", "run", "ranks.jsonl", *words, *more)
    assert [row["prompt"] for row in predicted(*words[:2])] == [f"Q{n} " * n for n in range(1, 12)]
    assert Path("ranks.jsonl").read_text() == Path("out.jsonl").read_text()
