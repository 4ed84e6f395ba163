"""A prompt in a batch gets the tokens that a plain loop gives it alone."""

import random

import pytest
import torch
from torch import nn

from onward.recipes.decoding import Decoder, Request, batching
from onward.recipes.gpt import GPT
from support.chats import tiny_model

TWO = {"num_hidden_layers": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4, "mamba_proj_bias": True}
FAMILIES = {
    "llama": {},
    "llama eager": {"attn_implementation": "eager"},  # its softmax of padding is not a number in float64
    "gpt2": {"max_position_embeddings": 14},
    "roberta": {"is_decoder": True, "pad_token_id": 1},
    "bloom": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {**TWO, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {**TWO, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "bamba": {**TWO, **MAMBA2, "attn_layer_indices": [1]},
    "mamba": {},
    "rwkv": {**TWO, "attention_hidden_size": 16},
}


def lively(model):
    """Biases start at 0, where they hide what padding does."""
    with torch.no_grad():
        for name, each in model.named_parameters():
            if name.endswith("bias"):
                each.normal_(std=0.3)
    return model.double().eval()


def of_family(name):
    options = {"initializer_range": 0.5, "tie_word_embeddings": False, **FAMILIES[name]}
    return lively(tiny_model(name.split()[0], **options))


def own(context=16, **options):
    torch.manual_seed(0)
    return lively(GPT(264, context, 2, 2, 16, bias=True, tied=False, init_std=0.5, **options))


def texts(*lengths):
    chance = random.Random(0)
    return [[chance.randrange(2, 256) for _ in range(length)] for length in lengths]


@torch.no_grad()
def alone(model, ids, tokens, ends=(), limit=None, slide=False):
    text = list(ids)
    for _ in range(tokens):
        if limit and len(text) > limit and not slide:
            return text[len(ids) :], "context"
        output = model(torch.tensor([text[-limit:] if limit else text]))
        if (token := int(getattr(output, "logits", output)[0, -1].argmax())) in ends:
            return text[len(ids) :], "stop"
        text.append(token)
    return text[len(ids) :], "length"


def check(model, prompts, tokens, **options):
    """Every other prompt has a stop of its own, which comes early."""
    free = [alone(model, ids, tokens, **options) for ids in prompts]
    stops = [ids[number // 2 :][:1] * (number % 2) for number, (ids, _) in enumerate(free)]
    expected = [
        (ids[: ids.index(ends[0])], "stop", ends[0]) if ends else (ids, reason, None)
        for (ids, reason), ends in zip(free, stops, strict=True)
    ]
    requests = [Request(ids, tokens, ends) for ids, ends in zip(prompts, stops, strict=True)]
    for size in (None, 2):
        assert Decoder(model, 264, **options)(requests, size) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_of_transformers_writes_the_same_in_a_batch(family):
    check(of_family(family), texts(7, 1, 3, 9, 12), 5, limit=14)


def test_a_long_prompt_does_not_rescale_the_positions_of_a_short_one():
    rope = {**LONGROPE, "factor": 8.0, "original_max_position_embeddings": 12}
    check(lively(tiny_model(rope_parameters=rope, initializer_range=0.5)), texts(4, 5, 14, 7, 10), 6)


@pytest.mark.parametrize("options", [{}, {"rotary": True, "qk_norm": True, "bigrams": 31}])
def test_the_gpt_writes_the_same_in_a_batch_within_its_context_and_past_it(options):
    check(own(**options), texts(7, 1, 3, 9, 12, 16, 23, 2), 8, limit=16, slide=True)


def test_any_other_model_writes_the_same_in_a_batch():
    check(nn.Sequential(own()), texts(7, 6, 8, 15, 20, 1), 8, limit=16, slide=True)


def test_only_a_model_that_padding_leaves_alone_is_padded():
    found = {name: batching(of_family(name)) for name in ("llama", "mistral", "roberta")}
    assert found == {"llama": "padded", "mistral": "padded", "roberta": "unpadded"}


@pytest.mark.parametrize("ours", [True, False])
def test_each_token_is_read_once_and_a_row_that_has_stopped_no_more(ours):
    model = own() if ours else of_family("llama")
    prompts = texts(6, 2, 4)
    first = alone(model, prompts[0], 1)[0]
    assert batching(model) == "padded"
    shapes = []
    table = model.embedding if ours else model.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    Decoder(model, 264)([Request(prompts[0], 4, first), *(Request(ids, 4) for ids in prompts[1:])])
    assert shapes == [(3, 6), (2, 1), (2, 1), (2, 1)]


def sampled(model, prompts, seed=0, size=None):
    torch.manual_seed(seed)
    decoder = Decoder(model, 264, temperature=3.0, top_k=50, limit=16, slide=True)
    return [each.ids for each in decoder([Request(ids, 8) for ids in prompts], size)]


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours():
    model = own()
    prompts = texts(3, 7, 12, 15)
    together = sampled(model, prompts)
    assert together == [sampled(model, [ids])[0] for ids in prompts]
    assert together == sampled(model, prompts[::-1], size=3)[::-1]
    assert all(map(list.__ne__, together, sampled(model, prompts, seed=1)))
    again = sampled(model, prompts[:1] * 2)
    assert again[0] == together[0] != again[1]


@pytest.mark.parametrize(
    "family", ["own", "llama", *(pytest.param(each, marks=pytest.mark.slow) for each in list(FAMILIES)[1:])]
)
def test_seeded_samples_of_one_prompt_are_those_that_it_gets_alone(family):
    model = own() if family == "own" else of_family(family)
    decoder = Decoder(model, 264, temperature=3.0)
    requests = [Request(ids, 4, seed=f"{ids} {number}") for ids in texts(3, 7) for number in range(3)]
    expected = [decoder([each])[0] for each in requests]
    assert len({tuple(each.ids) for each in expected}) == 6
    assert decoder(requests) == expected
    rows = []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert decoder(requests[::-1], 4) == expected[::-1]
    if family in ("own", "llama"):
        assert rows[:2] == [1, 2]  # a prompt is read once


@pytest.mark.parametrize("room", [2, 0])
def test_prompts_that_do_not_fit_in_memory_go_in_halves(room):
    model = own()
    prompts = texts(3, 7, 4, 5, 6)
    expected = sampled(model, prompts)

    def run_out(_, inputs):
        if len(inputs[0]) > room and inputs[0].size(1) > 9:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.register_forward_pre_hook(run_out)
    if room:
        assert sampled(model, prompts) == expected
    else:
        with pytest.raises(torch.OutOfMemoryError):
            sampled(model, prompts)
