"""What counts as a secret. Every one here is made up."""

import time

import pytest

from onward.config import secrets

KEY = "hf_" + "madeUp" * 6


@pytest.mark.parametrize(
    ("key", "value", "secret"),
    [
        ("anything", KEY, KEY),
        ("token", "made-up-0001", "made-up-0001"),
        ("db_password", "pw", "pw"),
        ("password", 123456, "123456"),
        ("password", "$ecret 1!", "$ecret 1!"),
        ("password", "${oc.env:PW,madeup}", "madeup"),
        ("sources", [{"password": "madeup"}], "madeup"),
        ("apiKey", "madeup", "madeup"),
        ("wandb", {"key": "0f" * 20}, "0f0f"),
        ("aws_secret_access_key", "made/up+key", "made/up+key"),
        ("telegram_token", "12:" + "madeUp01" * 3, "madeUp01"),
        ("url", "postgresql://me:made@up@db/rows", "made@up"),
        ("url", "postgresql://${oc.env:USER}:%40madeup@db/rows", "madeup"),
        ("url", "https://host/rows?a=1&access_token=madeup&b=2", "madeup"),
        ("headers", {"Authorization": "Bearer madeup000001"}, "madeup000001"),
        ("setup", ["module load cuda", "export WANDB_API_KEY='madeup'"], "madeup"),
        ("setup", ["hf auth login --token madeup01"], "madeup01"),
        ("setup", ["export MY_TOKEN=made-up-one"], "made-up-one"),
        ("setup", ["export KAGGLE_KEY=" + "0f" * 16], "0f0f"),
        ("setup", ["export REDIS_PASS=madeup"], "madeup"),
        ("setup", ["curl -sO -u me:madeup https://host/rows"], "madeup"),
        ("setup", ["sshpass -p madeup scp host:rows ."], "madeup"),
        ("setup", ["echo madeup | docker login --password=madeup"], "=madeup"),
        ("db_token", "made-up-0001", "made-up-0001"),
        ("comet_key", "madeUp01" * 3, "madeUp01"),
        ("db", {"pass": "made-up-1"}, "made-up-1"),
        ("credentials", "me:madeup", "madeup"),
        ("headers", {"Authorization": "Token made-up-one"}, "made-up-one"),
        ("anything", "sk-proj-" + "madeUp01" * 3, "madeUp01"),
        ("notes", "the password: madeup1", "madeup1"),
    ],
)
def test_a_secret_is_found_and_blanked(key, value, secret):
    config = {"data": {key: value}}
    assert secrets.in_config(config)
    assert secret not in repr(secrets.blank_tree(config))
    assert not secrets.in_config(secrets.blank_tree(config))


def test_what_only_resembles_one_is_left_alone():
    config = {
        "tokenizer": "meta-llama/Llama-3.2-1B",
        "eos_token": "<|endoftext|>",
        "pad_token": "reserved_special_token_0",
        "bot_token": "Assistant",
        "task": {"tokens": 200, "token": "[MASK]", "key": "input_ids_2048_packed", "first_pass": "greedy"},
        "pooling": {"token": "cls"},
        "special_tokens": ["tool_call_1"],
        "model": {"token": "${oc.env:HF_TOKEN}", "use_auth_token": True, "revision": "0f" * 20},
        "password": "${oc.env:PW,null}",
        "password_file": "pw",
        "private_key": "~/.ssh/id_rsa",
        "url": "postgresql://me:${oc.env:PW}@db:5432/rows",
        "image": "docker://ubuntu:24.04@sha256:0f0f",
        "setup": [
            "export HF_TOKEN=$(cat ~/.token)",
            'export API_KEY="$KEY"',
            "export TOKENIZERS_PARALLELISM=0",
        ],
        "prompt": "Keep this secret from the password checker.",
        "prompts": [
            "Tell me a secret: what is love?",
            "Reset my password: please help",
            "Next token: 12345678",
        ],
        "names": ["sk-learn-baseline-lr3e-4-seed0", "Basic resnet50-baseline", "Basic ResNet50Baseline"],
        "api_key": "Bearer ${oc.env:KEY}",
        "headers": {"Authorization": "Bearer ${oc.env:KEY}"},
        "image_token": "image_patch_50257",
        "placeholder_token": "my-new-concept",
        "label_key": "DiagnosisCodeICD10Primary",
        "second_pass": "epoch10",
        "TWO_PASS": "yes",
        "cache_key": "0f" * 16,
        "sampler": {"pass": "forward", "credentials": "default"},
        "more_setup": [
            "export EOS_TOKEN=endoftext",
            "export SORT_KEY=length",
            "docker run -u 1000:1000 mine",
        ],
    }
    assert secrets.in_config(config) == {}
    assert secrets.blank_tree(config) == config


def test_a_text_loses_the_configs_secrets_and_the_environments(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    text = "job.py --password typed-here; denied: stored-here, from-the-shell"
    expected = "job.py --password ***; denied: ***, ${oc.env:HF_TOKEN}"
    assert secrets.redact(text, {"secret": "stored-here"}) == expected


@pytest.mark.parametrize("piece", ["a", "key", "token=", "://a:", "sk-", "eyJ-", "key='"])
def test_a_long_line_takes_no_more_than_its_length(piece):
    started = time.process_time()
    secrets.redact(piece * 30_000, {})
    assert time.process_time() - started < 1
