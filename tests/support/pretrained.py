"""A stand-in for a model from the Hugging Face Hub."""

import torch

WORDS = ["<end>", "<unk>", "red", "green", "blue", "café", "and"]
TEXTS = [" ".join(WORDS[2 + (n + k) % 5] for k in range(1 + n % 6)) for n in range(30)]


def save_tiny_gpt2(folder):
    """A randomly initialised GPT-2 and its tokenizer, as a model folder."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    shape = {"n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)
