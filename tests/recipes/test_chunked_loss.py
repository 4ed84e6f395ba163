import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from support.chats import tiny_model

peft = pytest.importorskip("peft", reason="needs the hf extra")


class Own(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.table = nn.Embedding(264, 16)
        self.head = nn.Linear(16, 264)
        self.shift = nn.Parameter(torch.zeros(264))
        self.tail = tail

    def forward(self, ids):
        return self.tail(self, self.head(self.table(ids)))


def adapted(*targets):
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), config)


CHUNKED = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "capped": lambda: tiny_model("gemma2", final_logit_softcapping=0.7),
    "multiplied": lambda: tiny_model("cohere", logit_scale=0.3),
    "divided": lambda: tiny_model("granite", logits_scaling=4.0),
    "lora": lambda: adapted("q_proj"),
    "lora on the head": lambda: adapted("q_proj", "lm_head"),
    "gpt": lambda: GPT(264, 16, layers=1, width=16),
    "biased": lambda: Own(lambda model, logits: logits),
}
WHOLE = {
    "a weight after the head": lambda: Own(lambda model, logits: logits + model.shift),
    "changed in place": lambda: Own(lambda model, logits: logits.mul_(2)),
    "only in training": lambda: Own(lambda model, logits: logits * 2 if model.training else logits),
}


class Largest(TorchDispatchMode):
    """The most rows of logits that any operation returns."""

    rows = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.shape[-1:] == (264,) and result.shape[-2:] != (16, 264):
            self.rows = max(self.rows, result.numel() // 264)
        return result


def compare(model, autocast=None, tolerance=1e-5, device="cpu"):
    """Against a plain loss, as in a loop that scales it. Returns the most rows of logits that existed."""
    inputs, targets = torch.randint(264, (2, 3, 12), generator=torch.Generator().manual_seed(0)).to(device)
    targets[:, :4] = -100
    weights = [each for each in model.to(device).parameters() if each.requires_grad]
    task, largest = NextToken(chunk=5), Largest()
    with torch.autocast(device, autocast, enabled=autocast is not None):
        task(model, (inputs, targets))
        logits = getattr(output := model(inputs), "logits", output)
        expected = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")
        with largest:
            loss = task(model, (inputs, targets))
    with largest:
        ours = torch.autograd.grad(loss.total * 3, weights, materialize_grads=True)
    assert loss.count == 24
    assert loss.total.item() == pytest.approx(expected.item(), rel=tolerance)
    for one, other in zip(
        ours, torch.autograd.grad(expected * 3, weights, materialize_grads=True), strict=True
    ):
        assert (one - other).norm() <= tolerance * other.norm()
    return largest.rows


@pytest.mark.parametrize("kind", CHUNKED)
def test_chunks_give_the_plain_loss_and_gradients(kind):
    assert compare(CHUNKED[kind]()) == 5


@pytest.mark.parametrize("kind", WHOLE)
def test_a_model_whose_logits_are_more_than_its_head_s_is_run_whole(kind):
    assert compare(WHOLE[kind]()) == 36


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_chunks_under_autocast(dtype, tolerance, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert compare(CHUNKED["capped"](), dtype, tolerance, device) == 5


def test_a_batch_without_targets_has_gradients_of_zero():
    model, inputs = CHUNKED["tied"](), torch.ones(2, 4, dtype=torch.int64)
    loss = NextToken(chunk=5)(model, (inputs, inputs * -100))
    loss.total.backward()
    assert (loss.total.item(), loss.count.item()) == (0, 0)
    assert not any(each.grad.any() for each in model.parameters())
