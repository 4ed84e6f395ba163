"""Tiny chat models, whose tokenizer has a token for each byte."""

import json
import re

import torch

TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = r"<\|[\w ]+\|>|<｜[^｜]+｜>|<\w+_of_\w+>|<\|\w+>|<\w+\|>|\[/?INST\]"  # noqa: RUF001
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def byte_tokenizer(template=TEMPLATE):
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|over|>"]
    backend.add_special_tokens(
        ["<s>", "</s>", *dict.fromkeys([*roles, *re.findall(SPECIAL, template or "")])]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def tiny_model(family="llama", **options):
    import transformers

    shape = {**SHAPE, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 264, "initializer_range": 0.2}
    ends = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**shape, **ends, **options})
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_chat_model(folder, **options):
    byte_tokenizer().save_pretrained(folder)
    tiny_model(tie_word_embeddings=True, **options).save_pretrained(folder)
    return str(folder)


def turns(*contents, system=None):
    """The user and the assistant, by turns."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]
    return [{"role": "system", "content": system}] * (system is not None) + messages


def write_chats(path, conversations):
    records = [each if isinstance(each, dict) else {"messages": each} for each in conversations]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def scored_texts(data):
    """Each stretch of the training targets that the loss covers."""
    texts = []
    for _, targets, _ in data.train:
        for stretch in re.findall(r"\d[\d ]*", " ".join(map(str, targets.tolist())).replace("-100", "|")):
            ids = list(map(int, stretch.split()))
            texts.append(data.info["tokenizer"].backend.decode(ids, skip_special_tokens=False))
    return texts
