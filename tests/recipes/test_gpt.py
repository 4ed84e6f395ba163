import math

import pytest
import torch
from torch import nn

from onward import InputError
from onward.errors import RunError
from onward.recipes.generation import generate
from onward.recipes.gpt import GPT, rotary_angles
from onward.recipes.next_token import NextToken
from onward.recipes.tokenizers import Characters, from_json

MODERN = {"rotary": True, "qk_norm": True, "activation": "squared_relu", "tied": False, "bigrams": 13}


def test_the_plain_model_equals_torch_s_own_transformer():
    model = GPT(11, 8, layers=1, heads=2, width=16, bias=True, init_std=0.5).double()
    block = model.blocks[0]
    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True).double()
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attention.qkv.parameters()
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.attention.out, block.up, block.down
    tokens = torch.randint(11, (3, 8))
    x = layer(model.embedding(tokens) + model.positions.weight, torch.ones(8, 8, dtype=torch.bool).triu(1))
    torch.testing.assert_close(model(tokens), model.norm(x) @ model.embedding.weight.T)


def test_nanogpt_s_cpu_model_has_its_published_size():
    assert sum(weight.numel() for weight in GPT(65, 64).parameters()) == 804_096


@pytest.mark.parametrize("options", [{}, MODERN])
def test_a_position_sees_the_past_and_not_the_future(options):
    model = GPT(11, 8, 2, 2, 16, **options).double()
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 9, 6, 7, 8]])
    first, second = model(tokens)
    assert ((first - second).abs().amax(-1) > 1e-12).tolist() == [False] * 4 + [True] * 4
    with torch.autocast("cpu", torch.bfloat16):
        assert model.float()(tokens).dtype == torch.bfloat16


def test_rotary_positions_turn_pairs_as_complex_numbers_do():
    x = torch.randn(5, 1, 4, dtype=torch.float64)
    cos, sin = rotary_angles(5, 4, x)
    turns = torch.exp(1j * torch.arange(5.0).double()[:, None, None] * torch.tensor([1, 0.01], dtype=x.dtype))
    turned = torch.complex(x[..., :2], x[..., 2:]) * turns
    torch.testing.assert_close(x * cos + x.roll(2, -1) * sin, torch.cat([turned.real, turned.imag], -1))


def test_reset_parameters_fills_a_model_from_the_meta_device():
    with torch.device("meta"):
        model = GPT(100, 64, 2, 2, 64, bias=True, tied=False)
    for weight in model.to_empty(device="cpu").parameters():
        nn.init.constant_(weight, math.nan)
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    for weight, usual in zip(
        model.parameters(), GPT(100, 64, 2, 2, 64, bias=True, tied=False).parameters(), strict=True
    ):
        assert weight.square().mean().item() == pytest.approx(usual.square().mean().item(), rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": None}, "model.vocab_size"),
        ({"width": 30}, "multiple of 4"),
        ({"width": 12, "rotary": True}, "multiple of 8"),
        ({"layers": "two"}, "model.layers=two"),
        ({"dropout": 1.5}, "model.dropout=1.5"),
        ({"tied": "maybe"}, "model.tied=maybe"),
        ({"activation": "relu"}, "gelu or squared_relu"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        GPT(**{"vocab_size": 5, **options})


def test_the_loss_is_a_sum_that_ignores_padding():
    model = nn.Embedding.from_pretrained(torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log())
    loss = NextToken()(model, (torch.tensor([[0, 1, 1]]), torch.tensor([[1, 1, -100]])))
    assert (loss.total.item(), loss.count) == (pytest.approx(-math.log(0.5 * 0.1)), 2)


IDS = torch.tensor([[0, 1, 2, 7]])


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (GPT(5, 4, 1, 1, 8), (IDS, IDS), "embedding has 5 rows, for ids up to 7"),
        (GPT(8, 3, 1, 1, 8), (IDS, IDS), "model.context=4"),
        (GPT(8, 4, 1, 1, 8), (IDS.float(), IDS), "token ids"),
        (nn.Embedding(8, 5), (IDS, IDS), "has 5 tokens, but the data needs 8"),
        (nn.Embedding(8, 8), (IDS, IDS[:, 0]), "logits of shape"),
        (nn.Embedding(8, 8), (IDS, IDS.float()), "integer targets"),
        (nn.Embedding(8, 8), {"ids": IDS}, r"\(inputs, targets\)"),
    ],
)
def test_a_model_that_does_not_fit_the_batch_is_refused(model, batch, message):
    with pytest.raises(InputError, match=message):
        NextToken()(model, batch)


def constant(*chances):
    return nn.Embedding.from_pretrained(torch.tensor(chances).log().expand(len(chances), -1))


def test_greedy_generation_follows_the_model_past_its_context():
    successor = nn.Embedding.from_pretrained(torch.eye(4).roll(1, 1))
    tokenizer = from_json(Characters("\nabé").to_json())
    assert generate(successor, tokenizer, "be\u0301", tokens=5, temperature=0, context=2) == "bé\nabé\n"
    assert generate(successor, tokenizer, tokens=3, temperature=0) == "abé"
    assert len(generate(GPT(9, 4, 1, 1, 8), tokenizer, "ababab", tokens=20)) == 26


@pytest.mark.parametrize(
    ("temperature", "top_k", "share"), [(1, None, 0.6), (0.5, None, 36 / 46), (1, 2, 2 / 3)]
)
def test_temperature_and_top_k_reshape_the_distribution(temperature, top_k, share):
    torch.manual_seed(0)
    drawn = generate(
        constant(0.6, 0.3, 0.1),
        Characters("abc"),
        tokens=3000,
        temperature=temperature,
        top_k=top_k,
        context=1,
    )
    assert drawn.count("a") / 3000 == pytest.approx(share, abs=0.025)
    assert ("c" in drawn) == (top_k is None)


@pytest.mark.parametrize("options", [{"prompt": "z"}, {"tokens": -1}, {"temperature": -1}, {"top_k": 0}])
def test_bad_sampling_arguments_are_refused(options):
    with pytest.raises(InputError, match=str(*options.values())):
        generate(constant(0.5, 0.5), Characters("ab"), **options)


def test_a_diverged_model_is_named():
    with pytest.raises(RunError, match="not finite"):
        generate(constant(math.nan, 0.5), Characters("ab"))
