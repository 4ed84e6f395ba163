"""The CPU's fused attention stands in for CUDA's: both are reached through the dispatcher."""

import pytest
import torch

from onward.backend import operators

NAME = "_scaled_dot_product_flash_attention_for_cpu_backward"
WARN, STRICT = 1, 2


def loss(x):
    return torch.nn.functional.scaled_dot_product_attention(x * 2, x, x).square().sum()


@pytest.fixture
def modes():
    """The mode that each call of the kernel has seen. The kernel is replaced by one that only looks."""
    seen = []

    def kernel(gradient, query, key, value, *arguments, **options):
        seen.append(torch.get_deterministic_debug_mode())
        meta = [
            each.to("meta") if torch.is_tensor(each) else each
            for each in (gradient, query, key, value, *arguments)
        ]
        shapes = getattr(torch.ops.aten, NAME)(*meta, **options)
        return tuple(torch.zeros_like(each, device="cpu") for each in shapes)

    library = torch.library.Library("aten", "IMPL")
    library.impl(NAME, kernel, "CPU")
    torch.set_deterministic_debug_mode(WARN)
    yield seen
    torch.set_deterministic_debug_mode("default")
    library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_attentions_backward_is_strict_even_after_a_loss_without_it(modes, compiled):
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    x.register_hook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
    with operators.strictly([NAME]):
        x.sum().backward()
        (torch.compile(loss) if compiled else loss)(x).backward()
    assert modes == [WARN, STRICT, WARN]
    loss(x).backward()
    assert modes[3:] == [WARN, WARN]


def test_the_gradient_is_torchs_own():
    x = torch.randn(2, 2, 4, 8, requires_grad=True)
    with operators.strictly([NAME, *operators.CUDA_ATTENTION]):
        (ours,) = torch.autograd.grad(loss(x), x)
    assert torch.equal(ours, torch.autograd.grad(loss(x), x)[0])
