"""Packed rows in half precision, where a GPU has a kernel for them."""

from types import SimpleNamespace

import pytest
import torch

from onward.backend.device import Device
from onward.recipes import attention
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from support.architectures import tiny_config

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["gpt", "llama", "qwen3_moe"])
def test_packs_give_the_gradients_of_their_documents_and_the_same_bits_each_time(device, family):
    transformers = pytest.importorskip("transformers")
    length = 256 if device == "cuda" else 2
    torch.manual_seed(0)
    if family == "gpt":
        model = GPT(264, 4 * length, layers=2, heads=2, width=64, rotary=True, init_std=0.1)
    else:  # with every expert chosen, rounding changes no choice
        config = tiny_config(family, num_attention_heads=4, num_experts_per_tok=4, output_router_logits=False)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(device)
    inputs, targets = torch.randint(2, 256, (2, 2, 4 * length))
    positions = torch.cat([torch.arange(length), torch.arange(3 * length)]).repeat(2, 1)
    place = Device(SimpleNamespace(device=device, precision="bf16", deterministic=True, compile=False), 0)
    task = NextToken()

    def gradients(*batches):
        with place.autocast():
            loss = sum(task(model, place.put(batch)).total for batch in batches)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    with place.kernels():
        first, *others = (gradients((inputs, targets, positions)) for _ in range(4))
        with place.autocast():
            assert bool(task._bounds) == attention.has_kernel(place.torch)
        sizes = [length, 3 * length]
        alone = gradients(*zip(inputs.split(sizes, 1), targets.split(sizes, 1), strict=True))
    assert all(torch.equal(first, each) for each in others)
    assert (first - alone).norm() < 0.05 * alone.norm()
