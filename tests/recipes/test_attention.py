"""Packed rows as a GPU runs them, with a plain loop over the documents in place of its kernel."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from onward.recipes import attention, transformers_patches
from onward.recipes.gpt import GPT
from onward.recipes.huggingface import causal_lm
from onward.recipes.next_token import NextToken
from support.architectures import MORE, USUAL, tiny_config

transformers = pytest.importorskip("transformers")
varlen = pytest.importorskip("torch.nn.attention.varlen")

LENGTHS = [[11, 1, 4], [16], [3, 13]]
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
INPUTS, TARGETS = torch.randint(2, 256, (2, 3, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def kernel(monkeypatch):
    """The bounds of each call."""
    calls = []

    def by_document(query, key, value, bounds, _, longest, __, *, scale, window_size):
        assert window_size == (-1, 0) and bounds.dtype == torch.int32 and bounds.diff().max() <= longest
        calls.append(bounds.tolist())
        parts = [[each[a:b].transpose(0, 1) for each in (query, key, value)] for a, b in pairwise(calls[-1])]
        mixed = [F.scaled_dot_product_attention(*each, is_causal=True, scale=scale) for each in parts]
        return torch.cat(mixed, 1).transpose(0, 1).contiguous()

    monkeypatch.setattr(varlen, "varlen_attn", by_document)
    monkeypatch.setattr(attention, "has_kernel", lambda device: True)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda kind: torch.float32)
    return calls


def build(family, **options):
    torch.manual_seed(0)
    if family == "gpt":
        return GPT(264, 16, layers=2, heads=2, **{"width": 16, "rotary": True, "init_std": 0.2, **options})
    config = tiny_config(family, **options)
    text = config.get_text_config()
    if getattr(text, "sliding_window", None) == 4:
        text.sliding_window = 8  # shorter than a document, and longer than the rows of the trials
    text.output_router_logits = False
    text.z_loss_coefficient = 0.0
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_as_if_alone(model, task):
    expected = 0
    for inputs, targets, lengths in zip(INPUTS, TARGETS, LENGTHS, strict=True):
        for ids, wanted in zip(inputs.split(lengths), targets.split(lengths), strict=True):
            output = model(ids[None])
            expected += F.cross_entropy(getattr(output, "logits", output)[0], wanted, reduction="sum")
    found = task(model, (INPUTS, TARGETS, POSITIONS)).total
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    weights = [each for each in model.parameters() if each.requires_grad]
    ours, theirs = (
        torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])
        for loss in (found, expected)
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("gpt", {}, 2),
        ("gpt", {"width": 12}, 0),
        ("llama", {"num_attention_heads": 4}, 2),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, 1),
        ("mistral", {}, 0),
        ("llama4_text", {}, 0),
        ("falcon", {}, 0),
    ],
)
def test_the_kernel_takes_the_layers_that_see_a_whole_document(kernel, family, options, layers):
    assert_as_if_alone(build(family, **options), NextToken())
    assert kernel.count([0, 11, 12, 16, 32, 35, 48]) == layers


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*USUAL, *MORE, "doge"])
def test_no_architecture_lets_documents_see_each_other(kernel, family):
    assert_as_if_alone(build(family), NextToken())


@pytest.mark.parametrize("fault", ["one_document", "no_gradient", "refuses"])
def test_a_kernel_that_disagrees_with_the_mask_is_not_used(kernel, monkeypatch, caplog, fault):
    right = varlen.varlen_attn

    def wrong(query, key, value, bounds, _, longest, __, **options):
        if fault == "refuses":
            raise RuntimeError("cuDNN backend does not support window attention.")
        if fault == "one_document":
            bounds = torch.arange(0, len(query) + 1, longest, dtype=torch.int32)
        key = key + (key.detach() - key) * (fault == "no_gradient")
        return right(query, key, value, bounds, bounds, longest, longest, **options)

    monkeypatch.setattr(varlen, "varlen_attn", wrong)
    assert_as_if_alone(build("gpt"), NextToken())
    assert "take a mask" in caplog.text


def test_a_call_outside_autocast_takes_the_mask(kernel, monkeypatch):
    model = build("gpt")
    task = NextToken()
    task(model, (INPUTS, TARGETS, POSITIONS))
    kernel.clear()
    monkeypatch.setattr(attention, "has_kernel", lambda device: False)
    assert_as_if_alone(model, task)
    assert not kernel


def test_the_compiler_sees_bounds_of_one_length_unless_documents_are_very_short():
    def bounds(length):
        return attention.document_bounds(torch.arange(256).expand(2, -1) % length, True)

    assert bounds(256).tolist() == [0, 256, *[512] * 47]
    assert bounds(32).tolist() == [*range(0, 512, 32), *[512] * 33]
    assert bounds(8) is None


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs its window_size")
def test_the_real_operator_takes_the_call_and_has_gradients_for_shared_heads():
    given = [torch.empty(3, heads, 16, 8, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    mixed = attention.attend(*given, attention.document_bounds(POSITIONS, True).to("meta"), 0.5)
    assert mixed.shape == (3, 16, 4, 8) and mixed.element_size() == 2
    assert [each.shape for each in torch.autograd.grad(mixed.sum(), given)] == [each.shape for each in given]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_follow_autocast(family):
    model = build(family)
    task = NextToken()
    exact = task(model, (INPUTS, TARGETS)).total
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
        rounded = task(model, (INPUTS, TARGETS)).total
    products = [each for each in profile.events() if each.name == "aten::_grouped_mm"]
    assert [each.input_dtypes[:2] for each in products] == [["c10::BFloat16"] * 2] * 4
    assert rounded.item() == pytest.approx(exact.item(), rel=0.02)
    rounded.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "experts" in name)


def expert_types(model):
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu", torch.bfloat16):
        model(INPUTS)
    return {each.input_dtypes[1] for each in profile.events() if each.name == "aten::_grouped_mm"}


def test_experts_follow_autocast_with_any_task_but_not_in_other_models_of_the_process(tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    assert expert_types(causal_lm(str(tmp_path), pretrained=False)) == {"c10::BFloat16"}
    NextToken()(build("mixtral"), (INPUTS, TARGETS))
    assert expert_types(build("mixtral")) == {"float"}


def test_a_transformers_without_the_wrapped_names_is_left_as_it_is(kernel, monkeypatch):
    model = build("llama")
    with monkeypatch.context() as patch:
        patch.delattr("transformers.masking_utils.find_packed_sequence_indices")
        patch.delattr("transformers.integrations.moe.grouped_mm_experts_forward")
        patch.delattr(transformers.PreTrainedModel, "warn_if_padding_and_no_attention_mask")
        transformers_patches._wrap_library.__wrapped__()
    assert_as_if_alone(model, NextToken())


@pytest.mark.slow
def test_masks_and_positions_cause_no_wait_on_a_device():
    script = """
import torch, transformers, warnings
from support import simulated
from support.architectures import tiny_config
from onward.recipes.next_token import NextToken

simulated.install()
ids = torch.randint(2, 256, (2, 8)).to("sim")
positions = (torch.arange(8) % 5).repeat(2, 1).to("sim")
for family in ("llama", "gpt2", "gemma2"):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family)).to("sim")
    for batch in ((ids, ids), (ids, ids, positions)):
        task = NextToken()
        task(model, batch)
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.sim.set_sync_debug_mode("warn")
            task(model, batch)
            torch.sim.set_sync_debug_mode("default")
        print(len(waits))
"""
    command = [sys.executable, "-c", script]
    counts = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert counts.split() == ["0"] * 6
