import pytest
import torch
from torch.nn import functional as F

from onward import host_copies
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compiled", [False, True] if torch.cuda.device_count() else [False])
@pytest.mark.parametrize("known", [False, True])
def test_chunks_at_an_odd_vocabulary_give_the_plain_loss_and_gradients(device, known, compiled):
    torch.manual_seed(0)
    size = 50257 if device == "cuda" else 1031
    model = GPT(size, 64, layers=1, heads=1, width=16, init_std=0.3).to(device)
    weights = list(model.parameters())
    inputs, original = torch.randint(size, (2, 3, 64))
    original[:, 5:20] = -100
    inputs, targets = inputs.to(device), original.to(device)
    if known:
        host_copies.remember(targets, original)
    logits = model(inputs).flatten(0, 1)
    expected = F.cross_entropy(logits, targets.flatten(), reduction="sum")
    theirs = torch.cat([each.flatten() for each in torch.autograd.grad(expected, weights)])

    task = NextToken(chunk=64)
    task(model, (inputs, targets))
    torch.compiler.reset()
    call = torch.compile(lambda: task(model, (inputs, targets)), disable=not compiled)
    with torch.autocast(device, torch.bfloat16):
        total = call().total
    ours = torch.cat([each.flatten() for each in torch.autograd.grad(total, weights)])
    assert total.item() == pytest.approx(expected.item(), rel=2e-3)
    assert (ours - theirs).norm() < 4e-2 * theirs.norm()
