"""Tokenizers, text and weights of a real size, drawn at random, so that `make bench-gpu` needs no download."""

import json

import numpy as np
import torch

CUDA = torch.cuda.is_available()
CONTEXT = 1024 if CUDA else 32
GPT = {"layers": 12, "heads": 12, "width": 768} if CUDA else {"layers": 1, "heads": 2, "width": 16}
GPT_VOCABULARY = 50257 if CUDA else 61
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
TOY = dict(zip(SMOLLM2_135M, (64, 16, 32, 1, 2, 1), strict=True))
LLAMA = SMOLLM2_135M if CUDA else TOY
SPECIAL = ["<end>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> "
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }} <end>{% endgeneration %}"
    "{% else %}{{ message.content }} <end>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_tokenizer(folder, size):
    """Each number is a token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*SPECIAL, *map(str, range(size - len(SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def texts(count, usual, longest, vocabulary, seed):
    """Their lengths are log-normal, as those of real documents and turns roughly are."""
    chance = np.random.default_rng(seed)
    lengths = chance.lognormal(np.log(usual), 0.6, count).clip(1, longest).astype(int)
    return [" ".join(map(str, chance.integers(vocabulary - len(SPECIAL), size=each))) for each in lengths]


def write_corpus(folder):
    write_tokenizer(folder / "tokenizer", GPT_VOCABULARY)
    documents = texts(4000, CONTEXT // 3, CONTEXT - 1, GPT_VOCABULARY, 0)
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    tokens = np.random.default_rng(0).integers(GPT_VOCABULARY, size=2000 * CONTEXT, dtype=np.uint16)
    tokens.tofile(folder / "tokens.bin")


def write_chats(folder):
    """Returns the tokens of a mean conversation, and those of them that are trained on."""
    from transformers import LlamaConfig, LlamaForCausalLM

    size = LLAMA["vocab_size"]
    write_tokenizer(folder / "base", size)
    config = LlamaConfig(**LLAMA, tie_word_embeddings=True, bos_token_id=None, eos_token_id=0, pad_token_id=0)
    LlamaForCausalLM(config).save_pretrained(folder / "base")
    questions = texts(2000, CONTEXT // 16, CONTEXT // 4, size, 1)
    replies = texts(2000, CONTEXT // 7, CONTEXT // 2, size, 2)
    with (folder / "chats.jsonl").open("w") as file:
        for question, reply in zip(questions, replies, strict=True):
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            print(json.dumps({"messages": messages}), file=file)
    trained = np.mean([len(each.split()) + 1 for each in replies])
    return trained + np.mean([len(each.split()) + 3 for each in questions]), trained
