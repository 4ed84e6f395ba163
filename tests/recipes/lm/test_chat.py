import json
import logging
import re
import signal
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from onward import Data, InputError
from onward.hooks.ema import EMA
from onward.hooks.samples import Samples
from onward.recipes.generation import generate, reply
from onward.recipes.huggingface import causal_lm, pretrained_tokenizer
from onward.recipes.lm.chat import chat
from onward.recipes.next_token import NextToken
from onward.recipes.tokenizers import as_transformers, from_json
from support import assert_same, curves, saved_steps, wait_for
from support.chats import (
    TEMPLATE,
    byte_tokenizer,
    save_chat_model,
    scored_texts,
    tiny_model,
    turns,
    write_chats,
)
from support.training import fit, pause_at, paused

pytest.importorskip("peft", reason="needs the hf extra")

SHORT = [turns(f"q{n}" * (1 + n % 4), "yes" + "!" * (n % 3), *["and?", "no"] * (n % 2)) for n in range(16)]
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}],
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("tiny"))


def read(folder, conversations, **options):
    options = {"val_fraction": 0, "pack": False, **options}
    return chat(write_chats(Path("chats.jsonl"), conversations), str(folder), **options)


def published(family):
    """A tokenizer with a model family's own template, of which TRL ships a copy."""
    if (spec := find_spec("trl")) is None:
        pytest.skip("needs trl")
    tokenizer = byte_tokenizer(
        Path(spec.origin).with_name("chat_templates").joinpath(f"{family}.jinja").read_text()
    )
    tokenizer.save_pretrained(family)
    return tokenizer


@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("mistral", "</s>"),
        ("smollm2", "<|im_end|>"),
        ("glm4moe", "<|user|>"),
    ],
)
def test_the_loss_covers_each_reply_and_its_end_under_real_templates(family, end):
    tokenizer = published(family)
    # Replies that also occur in a heading, a question and the system turn.
    conversations = [turns("user", "user", "é?", "assistant", system="user"), turns("Hi", "Hi 🙂")]
    data = read(family, conversations)
    assert scored_texts(data) == [text + end for text in ("user", "assistant", "Hi 🙂")]
    assert data.info["tokenizer"].stops == [tokenizer.convert_tokens_to_ids(end)]
    for (inputs, _, _), messages in zip(data.train, conversations, strict=True):
        assert inputs.tolist() == tokenizer.apply_chat_template(messages)["input_ids"][: len(inputs)]


def test_reasoning_and_calls_are_trained_as_rendered_and_results_of_tools_are_not():
    published("qwen3")
    thought = "<think>\nhm\n</think>\n\n"
    called = [*turns("Q"), CALL, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "Seven"}]
    assert scored_texts(read("qwen3", [turns("Q", thought + "A", "R", thought + "B"), called])) == [
        thought + "B<|im_end|>",
        thought + "A<|im_end|>",  # in a row of its own, since the template drops earlier reasoning
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|im_end|>',
        "Seven<|im_end|>",
    ]
    published("gemma")
    with pytest.raises(InputError, match=r"Line 2 of chats.jsonl: .*System role not supported"):
        read("gemma", [turns("Q", "A"), turns("Q", "A", system="S")])


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*turns("go"), {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize("route", ["structs", "json"])
@pytest.mark.parametrize("kind", ["parquet", "saved"])
def test_a_table_gives_the_calls_and_tools_that_its_json_lines_had(route, kind):
    datasets = pytest.importorskip("datasets")
    published("qwen2_5")
    rows = [
        {"messages": calling({name: value}), "tools": [{"name": "f", "properties": {name: {"type": "any"}}}]}
        for name, value in {"city": "Oslo", "values": [1, None]}.items()
    ]
    expected = read("qwen2_5", rows).train.fingerprint
    if route == "json":  # `datasets` keeps objects whose keys differ as JSON text
        table = datasets.Dataset.from_json("chats.jsonl", cache_dir="cache")
    else:
        table = datasets.Dataset.from_list(rows)
    (table.to_parquet if kind == "parquet" else table.save_to_disk)(f"table.{kind}")
    assert chat(f"table.{kind}", "qwen2_5", val_fraction=0, pack=False).train.fingerprint == expected


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_arguments_in_json_text_as_openai_writes_them_are_not_quoted_again(family):
    published(family)
    arguments = {"city": "Tromsø", "day": None}
    (text,) = scored_texts(read(family, [calling(json.dumps(arguments, ensure_ascii=False))]))
    assert [text] == scored_texts(read(family, [calling(arguments)]))
    assert '{"city": "Tromsø", "day": null}' in text


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "developer", "content": "Be brief."}, "message 2, whose role is developer"),
        ({"role": "function", "content": "Sunny."}, "message 2, whose role is function"),
        ({"role": "assistant", "function_call": {"name": "f"}}, "the function_call of message 2"),
    ],
)
def test_a_turn_that_the_template_would_lose_is_refused(turn, cause):
    published("qwen2_5")
    with pytest.raises(InputError, match=f"Line 1 of chats.jsonl: The chat template leaves out {cause}"):
        read("qwen2_5", [[*turns("q"), turn, *turns("q", "a")]])


@pytest.mark.parametrize("weight", [0.5, 2, "0"])
def test_a_weight_that_would_count_as_one_is_refused(tiny, weight):
    with pytest.raises(InputError, match=r"Line 1 of chats\.jsonl: message 2 .* has the weight"):
        read(tiny, [[*turns("q"), {"role": "assistant", "content": "a", "weight": weight}]])


def test_a_system_field_is_the_system_turn(tiny):
    whole = turns("q", "a", system="Be brief.")
    forms = [{"messages": whole[1:]}, {"messages": whole}, {"prompt": "q", "completion": "a"}]
    given = read(tiny, [{"system": "Be brief.", **form} for form in forms])
    assert given.train.fingerprint == read(tiny, [whole] * 3).train.fingerprint


@pytest.mark.parametrize("path", ["chats", "chats/*.jsonl"])
def test_validation_files_under_the_path_are_not_trained_on(tiny, path):
    Path("chats").mkdir()
    for name in ("train", "val"):
        write_chats(Path(f"chats/{name}.jsonl"), [turns("q", name)])
    data = chat(path, tiny, val_path="chats/val.jsonl", pack=False)
    assert scored_texts(data) == ["train<|over|>"]
    assert len(data.val) == 1


def test_prompts_and_completions_are_chats_whose_earlier_replies_are_not_trained(tiny):
    listed = {"prompt": turns("Q", "old", "R"), "completion": [{"role": "assistant", "content": "new"}]}
    data = read(tiny, [{"prompt": "Q", "completion": "A <|over|> B"}, turns("Q", "A <|over|> B"), listed])
    assert scored_texts(data) == ["A <|over|> B<|over|>"] * 2 + ["new<|over|>"]
    torch.testing.assert_close(data.train[0], data.train[1])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "A"}, "is no chat"),
        ({"prompt": "Q"}, "is no chat"),
        ({"messages": "Q"}, "is not a list"),
        ({"messages": []}, "is empty"),
        ({"messages": [{"speaker": "gpt", "value": "A"}]}, "has no role"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "'asistant'"),
        ({"messages": turns("Q", 7)}, "message 2 .* no text"),
        ({"messages": [*turns("Q"), CALL]}, "leaves out the tool_calls"),
    ],
)
def test_a_malformed_record_is_named(tiny, record, cause):
    with pytest.raises(InputError, match=rf"Line 2 of chats\.jsonl.*{cause}"):
        read(tiny, [turns("Q", "A"), record])


def test_what_is_cut_or_left_out_is_counted(tiny, caplog):
    long = [turns("Q", "A" * 30), turns("Q", "B" * 40), turns("Q" * 30, "A")]
    with caplog.at_level(logging.WARNING):
        data = read(tiny, [turns("Q", "A"), *long, turns("Q"), turns("Q", " ")], context=10)
    assert scored_texts(data) == ["A<|over|>", "A" * 6, "B" * 6]  # no end is invented for a cut reply
    cut, beyond, silent = caplog.messages
    assert re.search(r"^2 of 6 .* truncated \(Line 2 .*Line 3 .*data.context=45 would", cut)
    assert re.search(r"^1 of 6 .* left out \(Line 4 ", beyond)
    assert re.search(r"^2 of 6 .* no reply tokens.* \(Line 5 ", silent)
    with pytest.raises(InputError, match="1 of 1 conversations"):
        read(tiny, [turns("Q")])


def test_a_tokenizer_without_a_template_gets_a_cure_that_works():
    byte_tokenizer(None).save_pretrained("base")
    with pytest.raises(InputError, match=r"no chat template.*data\.template"):
        read("base", SHORT)
    Path("own.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    saved = read("base", SHORT, template="own.jinja").info["tokenizer"].to_json()
    assert as_transformers(from_json(saved)).chat_template == TEMPLATE
    with pytest.raises(InputError, match="nothing after a reply"):
        read("base", SHORT, template="{% for turn in messages %}{{ turn.content }}{% endfor %}")
    assert pretrained_tokenizer("data.tokenizer", "base/tokenizer.json").end == 257
    Path("base/tokenizer.json").rename("alone.json")
    assert pretrained_tokenizer("data.tokenizer", "alone.json").end == 257


def test_packing_wastes_little_and_holds_out_whole_conversations(tiny):
    lengths = np.random.default_rng(0).lognormal(4.3, 0.8, 600).clip(1, 480).astype(int)
    conversations = [turns(str(n), "a" * length) for n, length in enumerate(lengths)]
    data = read(tiny, conversations, context=512, pack=True, val_fraction=0.1)
    assert sum(len(inputs) for inputs, _, _ in data.train) > 0.97 * 512 * len(data.train)
    assert sum(int((positions == 0).sum()) for _, _, positions in data.val) == 60
    assert sum(int((targets >= 0).sum()) for _, targets, _ in [*data.train, *data.val]) == sum(lengths + 1)


@pytest.mark.parametrize(
    ("family", "options", "takes_packs"),
    [
        ("llama", {"attn_implementation": "sdpa"}, True),
        ("llama", {"attn_implementation": "eager"}, True),
        ("gpt2", {}, True),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
)
def test_packed_loss_is_the_sum_of_what_transformers_gives_each_chat(tiny, family, options, takes_packs):
    model, tokenizer, task = tiny_model(family, **options).eval(), byte_tokenizer(), NextToken()
    data = read(tiny, SHORT[:7], context=64, pack=True)
    assert len(data.train) < 4
    loss = task(model, data.collate(list(data.train)))
    assert task._takes_packs == takes_packs
    marked = TEMPLATE.replace(
        "{{ turn.content }}<|over|>",
        "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}<|over|>{% endgeneration %}"
        "{% else %}{{ turn.content }}<|over|>{% endif %}{{ '' }}",
    )
    total = count = 0
    for messages in SHORT[:7]:
        one = tokenizer.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = one["input_ids"], one["assistant_masks"]
        total += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss * mask.sum()
        count += mask.sum()
    assert loss.count == count
    torch.testing.assert_close(loss.total, total)
    weights = list(model.parameters())
    gradients = [torch.autograd.grad(each, weights) for each in (loss.total, total)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_lora_on_bf16_weights_resumes_exactly_beside_an_average(tiny):
    def train(run, *hooks):
        torch.manual_seed(0)
        model = causal_lm(tiny, lora_rank=2, lora_dropout=0.1, dtype="bf16", attention="eager")
        data = read(tiny, SHORT, context=48, pack=True, val_fraction=0.2)
        fit(run, model, data, NextToken(3), [EMA(), Samples(4, "Hi", 3), *hooks], duration=4, batch_size=2)
        return model

    with paused():
        train("broken", pause_at(2))
    train("broken")
    model = train("unbroken")
    assert_same("broken", "unbroken")
    kinds = {(each.requires_grad, each.dtype) for each in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert model.config._attn_implementation == "eager"


def test_the_model_s_options_are_checked_and_a_config_is_enough(tiny):
    assert {each.dtype for each in causal_lm(tiny, dtype="bfloat16").parameters()} == {torch.float32}
    for key, value in [("dtype", "int8"), ("attention", "fast"), ("attention", "flash_attention_2")]:
        with pytest.raises(InputError, match=rf"model\.{key}={value}"):
            causal_lm(tiny, **{key: value})
    loaded = causal_lm(tiny).lm_head.weight
    for fresh in (causal_lm(f"{tiny}/config.json"), causal_lm(tiny, pretrained=False)):
        assert fresh.lm_head.weight.shape == loaded.shape
        assert not torch.equal(fresh.lm_head.weight, loaded)


@pytest.mark.parametrize("kind", ["fast", "bare", "slow"])
def test_a_run_keeps_any_tokenizer_of_hugging_face(kind):
    import transformers

    fast = byte_tokenizer()
    tokenizer = {"fast": fast, "bare": fast.backend_tokenizer, "slow": transformers.ByT5Tokenizer()}[kind]
    data = Data([(torch.tensor([3, 4]), torch.tensor([4, 5]))] * 4, info={"tokenizer": tokenizer})
    model = tiny_model(vocab_size=384)
    fit("out", model, data, NextToken(2), duration=1)
    saved = from_json(Path("out/checkpoints/step_00000001/tokenizer.json").read_text())
    assert generate(model, saved, "café", tokens=0) == "café"
    if kind == "fast":
        ids = fast.apply_chat_template(turns("Q"), add_generation_prompt=True, return_tensors="pt")
        expected = model.eval().generate(**ids, max_new_tokens=5, suppress_tokens=range(262, 384))
        text = fast.decode(expected[0, ids["input_ids"].size(1) :])
        assert reply(model, saved, turns("Q"), tokens=5, temperature=0) == text
    else:
        with pytest.raises(InputError, match="no chat template"):
            reply(model, saved, turns("Q"))


def job(tiny, *words):
    path = write_chats(Path("chats.jsonl").absolute(), [turns(f"q{n}", "yes") for n in range(40)])
    chosen = ["experiment=finetune_chat", f"model.name={tiny}", f"data.path={path}", "data.context=32"]
    return ["train", *chosen, "lr=3e-2", "mlflow.live=false", "device=cpu", *words]


@pytest.mark.slow
def test_a_killed_run_resumes_and_then_replies_and_stops(project, tiny):
    words = job(tiny, "duration=60", "checkpoint.every=5")
    started = project.start(*words, "run.dir=killed")
    wait_for(lambda: saved_steps(project / "killed"))
    started.process.kill()
    started.wait(-signal.SIGKILL)
    project.onward("resume", "killed")
    assert "assistant: yes\n" in project.onward(*words, "run.dir=unbroken").text
    assert_same(project / "killed", project / "unbroken")
    sample = ["sample", "killed", "--temperature", "0", "--prompt"]
    assert project.onward(*sample, "q7").out == "yes\n"
    assert project.onward(*sample, "q7", "--no-chat", "--tokens", "1").out.startswith("q7")
    assert project.onward(*sample, "q7", "--system", "S", "--no-chat", code=2)
    # The same vocabulary under another template is no reason to refuse the weights.
    (project / "other.jinja").write_text(TEMPLATE.replace("\n", " "))
    project.onward(*job(tiny, "duration=1", "init.path=killed", "data.template=other.jinja", "run.dir=next"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "words", "tolerance"),
    [
        (2, "strategy=ddp", 1e-4),
        (2, "strategy=fsdp memory.blocks=[model.layers.?] memory.recompute=true", 1e-4),
        (2, "strategy=fsdp precision=bf16 model.lora_rank=2 model.dtype=bf16", 2e-2),
        (1, "precision=fp16", 1e-2),
        (1, "compile=true", 1e-4),
    ],
)
@pytest.mark.exhaustive
def test_packs_and_chunks_train_as_whole_logits_on_one_rank_do(project, tiny, ranks, words, tolerance):
    short = job(tiny, "duration=3", "log.every=1", "lr=1e-2", "task.sample_tokens=0")
    same = [word for word in words.split() if word.startswith(("model.", "precision"))]
    project.onward(*short, *same, "task.chunk=0", "run.dir=plain")
    ours = [*short, *words.split(), "task.chunk=5", "run.dir=ours"]
    for started in project.start_ranks(ranks, *ours) if ranks > 1 else [project.start(*ours)]:
        text = started.wait().text
        assert "cannot be applied in chunks" not in text
        assert "does not keep packed" not in text
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert curves(project / "ours")[name] == pytest.approx(curves(project / "plain")[name], rel=tolerance)


@pytest.mark.hub
def test_smollm2_s_own_tokenizer():
    conversations = [turns("Hi", " Hello,  you.\n", "Bye", "\nBye 🙂", system="Be brief."), turns("1+1", "2")]
    data = read("HuggingFaceTB/SmolLM2-135M-Instruct", conversations)
    replies = [text.strip() for text in scored_texts(data)]
    assert replies == ["Hello,  you.\n<|im_end|>", "Bye 🙂<|im_end|>", "2<|im_end|>"]
    assert json.loads(data.info["tokenizer"].to_json())["stops"] == [2]
