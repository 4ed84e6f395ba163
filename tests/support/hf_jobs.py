"""Tiny models of transformers, each with rows of uneven length and the library's collator for them."""

import tokenizers
import torch
import transformers as hf

from onward import Data

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "café", "a", "film", "the", "dull"]
SHAPE = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SHAPE, **LAYERS, "num_key_value_heads": 2, "initializer_range": 0.3}
BERT = {
    **SHAPE,
    **LAYERS,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.3,
}
GPT2 = {**SHAPE, "n_embd": 8, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
BART = {
    **SHAPE,
    "d_model": 8,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 8,
    "dropout": 0,
}
T5 = {**SHAPE, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
EXPERTS = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 1.0}

MODELS = {
    "causal": ("LlamaForCausalLM", DECODER),
    "flattened": ("LlamaForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "unshifted": ("BartForCausalLM", BART),
    "experts": ("MixtralForCausalLM", {**DECODER, **EXPERTS}),
    "masked": ("BertForMaskedLM", BERT),
    "random_masks": ("BertForMaskedLM", {**BERT, "hidden_dropout_prob": 0.1}),
    "seq2seq": ("T5ForConditionalGeneration", {**T5, "decoder_start_token_id": 0}),
    "sequence": ("BertForSequenceClassification", {**BERT, "num_labels": 3}),
    "regression": ("BertForSequenceClassification", {**BERT, "num_labels": 1}),
    "multi_label": ("BertForSequenceClassification", {**BERT, "num_labels": 3}),
    "token": ("BertForTokenClassification", {**BERT, "num_labels": 3}),
    "answers": ("BertForQuestionAnswering", BERT),
}


def tokenizer(**special):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = special or {"pad_token": "[PAD]", "mask_token": "[MASK]"}
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special)


def model(kind):
    name, settings = MODELS[kind]
    torch.manual_seed(0)
    return getattr(hf, name)(getattr(hf, name).config_class(**settings))


def row(kind, number):
    ids = [5 + (number + place * place) % 7 for place in range([2, 3, 11, 14, 2, 9, 5, 2][number % 8])]
    labels = {
        # The first two rows have no masked token, and make a micro-batch.
        "masked": {
            "labels": [each if place % 3 == 2 and number > 1 else -100 for place, each in enumerate(ids)]
        },
        "seq2seq": {"labels": ids[::-1][: 1 + number]},
        "sequence": {"label": number % 3},
        "regression": {"label": number / 4},
        "multi_label": {"label": [float(number % each == 0) for each in (2, 3, 4)]},
        "token": {"labels": [-100, *(each % 3 for each in ids[1:])]},
        "answers": {"start_positions": 0, "end_positions": 1},
    }
    return {"input_ids": ids, **labels.get(kind, {})}


def data(kind, seed=None):
    words = tokenizer()
    if kind in ("masked", "token"):
        collate = hf.DataCollatorForTokenClassification(words)
    elif kind in ("sequence", "regression", "multi_label", "answers"):
        collate = hf.DataCollatorWithPadding(words)
    elif kind == "seq2seq":
        collate = hf.DataCollatorForSeq2Seq(words)
    elif kind == "flattened":
        collate = hf.DataCollatorWithFlattening()
    else:
        collate = hf.DataCollatorForLanguageModeling(
            words, mlm=kind == "random_masks", mlm_probability=0.4, seed=seed
        )
    rows = [row(kind, number) for number in range(8)]
    return Data(rows, rows, collate=collate, order=range(8))
