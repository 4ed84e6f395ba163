"""What `data=chat` trains on is what the tokenizer and its template give for the record."""

import csv
import json
import logging
import random
import re
import time
import zlib
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from onward import InputError
from onward.recipes.chat_template import Template, dated
from onward.recipes.lm.chat import chat
from onward.recipes.lm.chat_tokens import Reader
from onward.recipes.next_token import NextToken
from onward.recipes.tokenizers import Pretrained, as_transformers, from_json
from support import assert_same
from support.chats import TEMPLATE, byte_tokenizer, scored_texts, tiny_model, turns, write_chats
from support.training import fit, pause_at, paused

pytest.importorskip("transformers", reason="needs the hf extra")
if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl", allow_module_level=True)

TEMPLATES = {file.stem: file for file in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))}
USUAL = (
    "deepseek_r1_distill",
    "deepseekv3",
    "gemma4",
    "glm4_7",
    "gptoss",
    "idefics3",
    "qwen3",
    "qwen3_coder",
)


def call(value, arguments=dict):
    function = {"name": "Rclimb", "arguments": arguments({"Rpeak": value})}
    return [{"id": f"{value:_<9}", "type": "function", "function": function}]


def said(content="", **more):
    return {"role": "assistant", "content": content, **more}


def result(content, value):
    return {"role": "tool", "name": "Rclimb", "tool_call_id": f"{value:_<9}", "content": content}


def chats(arguments=dict):
    """Words that the model must learn to write begin with R, and those that it must not with Q."""
    first = call("Rfuji", arguments)
    return {
        "plain": turns("Qa", "Ra"),
        "system": turns("Qa", "Ra", "Qb", "Rb", system="Qs"),
        "reasoning": [
            *turns("Qa"),
            said("Ra", reasoning_content="Rx"),
            *turns("Qb"),
            said("Rb", thinking="Ry"),
        ],
        "think": turns("Qa", "<think>\nRx\n</think>\n\nRa", "Qb", "<think>\nRy\n</think>\n\nRb"),
        "tool": [*turns("Qa"), said(tool_calls=first), result("Qr", "Rfuji"), said("Ra"), *turns("Qb", "Rb")],
        "agent": [
            *turns("Qa"),
            said(reasoning_content="Rx", tool_calls=first),
            result("Qr", "Rfuji"),
            said("Rz", tool_calls=call("Retna", arguments)),
            result("Qt", "Retna"),
            said("Ra", reasoning_content="Ry"),
        ],
    }


def words(messages, letter):
    named = [{**each, "name": ""} for each in messages]
    return set(re.findall(rf"\b{letter}[a-z]+", json.dumps(named).replace("\\n", " ")))


def renderings(tokenizer, messages):
    """Of a conversation, in each form that templates take, if transformers shows its questions and last reply."""
    import jinja2

    parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    quoted = json.loads(json.dumps(messages))
    for each in (call["function"] for message in quoted for call in message.get("tool_calls", ())):
        each["arguments"] = json.dumps(each["arguments"])
    for form in (messages, quoted, parts):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            continue
        if all(word in text for word in words(messages, "Q") | words(messages[-1:], "R")):
            yield text


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in TEMPLATES]
)
def test_every_part_of_a_reply_is_trained_in_the_template_s_own_tokens_or_the_record_is_refused(name):
    tokenizer = byte_tokenizer(TEMPLATES[name].read_text())
    reader = Reader(Template(Pretrained(tokenizer.backend_tokenizer, 257), tokenizer), 16384)
    for kind, messages in chats().items():
        ends = [end for end, each in enumerate(messages, 1) if each["role"] == "assistant"]
        expected = [list(renderings(tokenizer, messages[:end])) for end in ends]
        if not all(expected):
            with pytest.raises(InputError, match=r"^Line 7: The chat template"):
                list(reader.read([({"messages": messages}, "Line 7")]))
            continue
        records = [({"messages": each}, "Line 7") for each in (messages, chats(json.dumps)[kind])]
        ours, from_text = reader.read(records)
        assert [each.ids.tolist() for each in ours.chats] == [each.ids.tolist() for each in from_text.chats]
        right = [tokenizer.encode(texts[0], add_special_tokens=False) for texts in expected]
        for ids, _ in ours.chats:  # the last may be what opens the next turn, where a template closes none
            assert ids[:-1].tolist() in [each[: len(ids) - 1] for each in right], kind
        trained = " ".join(tokenizer.decode(ids[scored]) for ids, scored in ours.chats)
        once = words(messages, "R") - {"Rclimb", "Rpeak"}
        assert {word: trained.count(word) for word in once} == dict.fromkeys(once, 1), kind
        assert all(word in trained for word in words(messages, "R")), kind
        assert not any(word in trained for word in words(messages, "Q")), kind


def saved(name="own", template=TEMPLATE):
    tokenizer = byte_tokenizer(TEMPLATES[name].read_text() if name in TEMPLATES else template)
    tokenizer.save_pretrained(name)
    return tokenizer


def read(name, records, **options):
    return chat(
        write_chats(Path("chats.jsonl"), records), name, **{"val_fraction": 0, "pack": False, **options}
    )


def test_any_script_white_space_and_special_token_is_tokenized_as_the_tokenizer_does():
    pieces = [
        "cafe\u0301",
        "\u09b9\u09df",
        "\u095b",
        "\u0628\u0651\u064e",
        "\u2126",
        "\ufb01",
        "\u1112\u1161",
        "漢",
    ]
    pieces += [
        "👩\u200d🔬",
        " ",
        "  ",
        "\t",
        "\n",
        "\r\n",
        "\r",
        "\xa0",
        "\u2028",
        "\x85",
        "\ufeff",
        "\x00",
        "\x1a",
    ]
    pieces += ["<|over|>", "<|user|>", "<s>", "</think>", "{{ x }}", "word"]
    draw = random.Random(0)

    def text():
        return "".join(draw.choices(pieces, k=draw.randrange(6)))

    tokenizer = saved()
    records = [turns(*(text() + "." + text() for _ in range(draw.choice([2, 4])))) for _ in range(200)]
    data = read("own", records)
    assert scored_texts(data) == [each["content"] + "<|over|>" for record in records for each in record[1::2]]
    for (inputs, _, _), messages in zip(data.train, records, strict=True):
        assert inputs.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)[:-2]


def test_a_reply_that_loses_its_reasoning_is_refused_with_a_cure_that_works():
    saved("deepseek_r1_distill")
    records = [turns("Q", "A"), turns("Q", "<think>\nhm\n</think>\n\nA")]
    with pytest.raises(InputError, match=r"Line 2 of chats\.jsonl: .* leaves out the text beside </think>"):
        read("deepseek_r1_distill", records)
    cured = read("deepseek_r1_distill", records, template=str(TEMPLATES["deepseek_r1_distill_training"]))
    assert "hm" in scored_texts(cured)[1]


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("glm4_7", {"<|user|>", "<|observation|>"}),
    ],
)
def test_generation_stops_after_an_answer_or_a_call_and_not_after_reasoning(name, stops):
    tokenizer = saved(name)
    data = read(name, [chats()["system"], chats()["reasoning"], chats()["tool"][:2]])
    assert set(tokenizer.convert_ids_to_tokens(data.info["tokenizer"].stops)) == stops


def test_the_choice_of_an_answer_is_trained_as_that_of_a_call_is():
    saved("gptoss")
    assert scored_texts(read("gptoss", [turns("Q", "A")])) == ["<|channel|>final<|message|>A<|return|>"]


@pytest.fixture
def zone(monkeypatch):
    def move(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_stopped_clock_renders_what_the_template_does_on_that_day(name):
    tokenizer = saved(name)
    today = date.today()
    right = tokenizer.apply_chat_template(turns("Q"), tokenize=False)
    tokenizer.chat_template = dated(tokenizer.chat_template, date(2001, 2, 3))
    assert "2001" in tokenizer.apply_chat_template(turns("Q"), tokenize=False)
    tokenizer.chat_template = dated(tokenizer.chat_template, today)
    assert tokenizer.apply_chat_template(turns("Q"), tokenize=False) == right or date.today() != today


def test_a_date_is_kept_with_the_tokenizer_whatever_the_day(zone):
    saved("llama3_2")
    records = [turns(f"q{n}", "a") for n in range(20)]
    zone("Etc/GMT+12")
    first = read("llama3_2", records, val_fraction=0.2)
    chosen = read("llama3_2", records, date="2025-03-09")
    zone("Etc/GMT-14")
    assert read("llama3_2", records, val_fraction=0.2).train.fingerprint == first.train.fingerprint
    kept = chosen.info["tokenizer"].to_json()
    assert read("llama3_2", records, tokenizer_json=kept).train.fingerprint == chosen.train.fingerprint
    exported = as_transformers(from_json(kept))
    assert "Today Date: 09 Mar 2025\n" in exported.apply_chat_template(records[0], tokenize=False)
    assert exported.apply_chat_template(records[0], return_dict=False)[:-1] == chosen.train[0][0].tolist()
    with pytest.raises(InputError, match=r"data\.date=soon is no date"):
        read("llama3_2", records, date="soon")


def held_out(data):
    return {re.search(r"q\d+", data.info["tokenizer"].decode(row[0].tolist())).group() for row in data.val}


def test_the_split_is_the_same_under_any_template_and_context():
    saved()
    saved("qwen3")
    records = [turns(f"q{n}", "<think>hm</think>" + "a" * n, "and?", "no") for n in range(50)]
    splits = [("own", 200), ("own", 30), ("qwen3", 200)]
    one, *others = (held_out(read(name, records, context=n, val_fraction=0.2)) for name, n in splits)
    assert len(one) == 10
    assert others == [one, one]


def as_an_earlier_release(name, records, **options):
    """Data whose split is by a hash of the tokens, with a tokenizer that is saved without saying so."""
    earlier = read(name, records).info["tokenizer"]
    earlier.split = None
    data = read(name, records, tokenizer_json=earlier.to_json(), **options)
    data.info["tokenizer"].split = None
    return data


def test_a_run_of_an_earlier_release_keeps_its_split_and_so_does_one_that_starts_from_it():
    tokenizer = saved()
    records = [turns(f"q{n}", "yes") for n in range(40)]
    ids = {n: tokenizer.apply_chat_template(each, return_dict=False)[:-1] for n, each in enumerate(records)}
    ranked = sorted(ids, key=lambda n: zlib.crc32(np.array(ids[n], "<i4").tobytes()))
    right = {f"q{n}" for n in ranked[:8]}
    assert held_out(read("own", records, val_fraction=0.2)) != right

    def train(run, data, *hooks, **settings):
        model = tiny_model(vocab_size=300)
        return fit(run, model, data, NextToken(sample_tokens=0), hooks, duration=4, batch_size=2, **settings)

    with paused():
        train("paused", as_an_earlier_release("own", records, val_fraction=0.2), pause_at(2))
    train("unbroken", as_an_earlier_release("own", records, val_fraction=0.2))
    assert held_out(train("paused", read("own", records, val_fraction=0.2)).data) == right
    assert_same("paused", "unbroken")
    other = read("own", records, val_fraction=0.2, template=TEMPLATE.replace("\n", " "))
    assert held_out(train("child", other, init={"path": "unbroken"}).data) == right
    kept = Path("child/checkpoints/step_00000004/tokenizer.json").read_text()
    assert held_out(read("own", records, val_fraction=0.2, tokenizer_json=kept)) == right


def test_a_tokenizer_with_added_tokens_is_used_on_the_split_of_an_earlier_run():
    tokenizer = saved()
    records = [turns(f"q{n}", "yes") for n in range(40)]
    before = as_an_earlier_release("own", records, val_fraction=0.2)
    fit("parent", tiny_model(vocab_size=300), before, NextToken(sample_tokens=0), duration=1, batch_size=2)
    tokenizer.add_tokens(["yes"])
    tokenizer.save_pretrained("more")
    job = (
        "child",
        tiny_model(vocab_size=300),
        read("more", records, val_fraction=0.2),
        NextToken(sample_tokens=0),
    )
    data = fit(*job, duration=1, batch_size=2, init={"path": "parent"}).data
    assert held_out(data) == held_out(before)
    assert tokenizer.convert_tokens_to_ids("yes") in data.train[0][1]
    kept = Path("child/checkpoints/step_00000001/tokenizer.json").read_text()
    assert (
        read("more", records, val_fraction=0.2, tokenizer_json=kept).val.fingerprint == data.val.fingerprint
    )


def test_a_prompt_and_completion_may_have_a_column_that_names_their_conversation():
    saved()
    given = read("own", [{"prompt": "Q", "completion": "A", "conversation": "a7f3"}])
    assert given.train.fingerprint == read("own", [turns("Q", "A")]).train.fingerprint


def test_a_run_that_split_a_folder_s_validation_file_with_the_rest_still_does():
    saved()
    records = [turns(f"q{n}", "yes") for n in range(40)]
    before = as_an_earlier_release("own", records, val_fraction=0.2)
    tokenizer = before.info["tokenizer"]
    tokenizer.split = {"files": tokenizer.files, "val_fraction": 0.2, "fingerprint": before.train.fingerprint}
    Path("folder").mkdir()
    write_chats(Path("folder/train.jsonl"), records[:30])
    write_chats(Path("folder/validation.jsonl"), records[30:])
    now = chat("folder", val_fraction=0.2, pack=False, tokenizer_json=tokenizer.to_json())
    assert held_out(now) == held_out(before)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_sharegpt_s_and_alpaca_s_layouts_are_the_chats_that_they_stand_for(kind):
    import pyarrow
    import pyarrow.parquet

    function = {"name": "f", "arguments": {"x": 1}}
    spoken = {
        "system": "S",
        "human": "Q",
        "function_call": json.dumps(function),
        "observation": "7",
        "gpt": "A",
    }
    records = [
        {"conversations": [{"from": speaker, "value": text} for speaker, text in spoken.items()]},
        {"instruction": " Add", "input": "1 2", "output": "3", "system": "S"},
        {"instruction": "Again", "input": "", "output": "007", "history": [["Q", "A"]]},
    ]
    called = said(tool_calls=[{"type": "function", "function": function}])
    meant = [
        [*turns("Q", system="S"), called, {"role": "tool", "content": "7"}, said("A")],
        turns(" Add\n\n1 2", "3", system="S"),
        turns("Q", "A", "Again", "007"),
    ]
    fields = list(dict.fromkeys(name for record in records for name in record))
    write_chats(Path("given.jsonl"), records)
    table = pyarrow.table({name: [record.get(name) for record in records] for name in fields})
    pyarrow.parquet.write_table(table, "given.parquet")
    with Path("given.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, fields)
        writer.writeheader()
        for record in records:
            writer.writerow({name: json.dumps(x) if isinstance(x, list) else x for name, x in record.items()})
    saved("qwen2_5")
    given = chat(f"given.{kind}", "qwen2_5", val_fraction=0, pack=False)
    assert given.train.fingerprint == read("qwen2_5", meant).train.fingerprint


@pytest.mark.parametrize(
    "huge",
    [turns("Q", "word " * 400_000), turns("Q", "A", "word " * 400_000, "B"), turns(*["Q", "A"] * 20_000)],
    ids=["reply", "question", "turns"],
)
def test_only_the_beginning_of_a_huge_chat_is_tokenized(huge, monkeypatch, caplog):
    tokenizer = saved()
    sizes = []
    scored = Reader._scored
    monkeypatch.setattr(Reader, "_scored", lambda *given: sizes.append(len(given[2])) or scored(*given))
    data = read("own", [huge], context=64)
    assert max(sizes) < 40_000
    beginning = [{**each, "content": each["content"][:100]} for each in huge[:100]]
    assert data.train[0][0].tolist() == tokenizer.apply_chat_template(beginning, return_dict=False)[:64]
    assert data.train.fingerprint == read("own", [beginning], context=64).train.fingerprint
    assert "are truncated (Line 1 of chats.jsonl). Raise data.context" in caplog.text


def test_the_default_context_cuts_a_few_chats_but_not_most(caplog):
    saved()
    long, short = turns("Q", "A" * 2000), turns("Q", "A")
    with caplog.at_level(logging.WARNING):
        read("own", [long, short, short])
    assert [record.kept for record in caplog.records] == [True]
    with pytest.raises(InputError, match=r"2 of 3 .* data\.context=2005 would .* data\.truncate=true"):
        read("own", [long, long, short])
    assert len(read("own", [long, long, short], truncate=True).train) == 3
    assert len(read("own", [long, long, short], context=2005).train) == 3


def test_a_test_split_without_replies_is_passed_over_unless_it_is_named(caplog):
    saved()
    Path("folder").mkdir()
    write_chats(Path("folder/train.jsonl"), [turns("Q", "A"), turns("R", "B")])
    for record in (turns("S"), {"prompt": "S"}):
        caplog.clear()
        write_chats(Path("folder/test.jsonl"), [record])
        assert chat("folder", "own").test is None
        assert "test split is not scored" in caplog.text
        with pytest.raises(InputError, match=r"Line 1 of folder/test\.jsonl"):
            chat("folder", "own", test_path="folder/test.jsonl")
