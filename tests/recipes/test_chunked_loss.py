import copy
import gc
import json
import re
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from onward import InputError
from onward.recipes import chunked_loss
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from support import curves, simulated
from support.chats import tiny_model
from support.layers import Largest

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


class Products(TorchDispatchMode):
    """The sizes of the products that have the vocabulary among them."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            sizes = sorted([*arguments[-2].shape, arguments[-1].size(1)])
            self.sizes += [sizes] if sizes[-1] > 1000 and sizes[0] > 1 else []
        return operator(*arguments, **(options or {}))


def odd_gpt(bias=False, tied=True):
    """With the same model that has torch's own head."""
    torch.manual_seed(0)
    model = GPT(1031, 16, layers=1, width=16, tied=tied).double()
    if bias:
        model.head = nn.Linear(16, 1031).double()
    plain = copy.deepcopy(model)
    plain.head.__class__ = nn.Linear
    return model, plain


def assert_plain(loss, model, plain, inputs, targets):
    expected = F.cross_entropy(plain(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(loss.total, expected)
    if torch.is_grad_enabled():
        ours = torch.autograd.grad(loss.total, list(model.parameters()))
        torch.testing.assert_close(ours, torch.autograd.grad(expected, list(plain.parameters())))


@pytest.mark.parametrize(
    ("chunk", "options"), [(0, {}), (18, {}), (18, {"tied": False}), (18, {"bias": True})]
)
def test_an_odd_vocabulary_is_padded_in_the_products_alone(chunk, options):
    model, plain = odd_gpt(**options)
    batch = tuple(torch.randint(1031, (2, 3, 12)))
    task = NextToken(chunk=chunk)
    task(model, batch)
    with Products() as products:
        task(model, batch).total.backward()
    assert {sizes[-1] for sizes in products.sizes} == {1088}
    assert_plain(task(model, batch), model, plain, *batch)
    assert model(batch[0]).shape == (3, 12, 1031)
    assert model.state_dict()["head.weight"].shape == (1031, 16)


@pytest.mark.parametrize("target", [1031, -1])
def test_a_target_in_the_padding_is_refused(target):
    inputs = torch.ones(2, 12, dtype=torch.int64)
    with pytest.raises(InputError, match=r"needs 1032|negative target"):
        NextToken(chunk=18)(odd_gpt()[0], (inputs, inputs * target))


def test_tokens_without_a_target_cost_the_head_nothing():
    model, _ = odd_gpt()
    inputs, targets = torch.randint(1031, (2, 3, 12))
    targets[:, 2:7] = -100
    task = NextToken(chunk=18)
    task(model, (inputs, targets))
    with Products() as products:
        task(model, (inputs, targets)).total.backward()
    assert sum(rows * width for rows, width, _ in products.sizes) == 3 * 21 * 16


def test_targets_that_only_the_device_knows_give_the_same_loss(monkeypatch):
    monkeypatch.setattr(chunked_loss, "on_host", lambda _: None)
    assert compare(CHUNKED["biased"]()) == 5


@pytest.mark.parametrize("failing_call", [0, 1, 2])
def test_a_head_that_runs_out_of_memory_keeps_no_activation(failing_call):
    """The first call is the model's own, and the others are chunks."""
    model = CHUNKED["biased"]()
    batch = tuple(torch.randint(264, (2, 3, 12)))
    task = NextToken(chunk=5)
    task(model, batch)
    activations, calls = [], iter(range(9))
    model.table.register_forward_hook(lambda *given: activations.append(weakref.ref(given[-1])))

    def allocate(*_):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError

    model.head.register_forward_hook(allocate)
    with pytest.raises(torch.OutOfMemoryError):
        task(model, batch)
    gc.collect()
    assert [each() for each in activations] == [None]


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.3, None), (1, 0.7), (2, 3)])
def test_the_gradient_that_is_compiled_is_autograd_s(scale, cap):
    logits = torch.randn(4, 9, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([0, -100, 8, 3])
    changed = cap * torch.tanh(logits * scale / cap) if cap else logits * scale
    loss = F.cross_entropy(changed, targets, reduction="sum")
    expected = torch.autograd.grad(loss, logits)[0], loss
    torch.testing.assert_close(chunked_loss.Tail(scale, cap).fused(logits, targets), expected)


@pytest.mark.slow
@pytest.mark.parametrize("recomputed", [False, True])
def test_compiled_code_has_the_loss_in_one_shape_for_any_number_of_targets(monkeypatch, recomputed):
    shapes = []

    def backend(graph, inputs):
        shapes.extend([inputs[0].size(0)] if re.search("nll_loss|cross_entropy", graph.code) else [])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model, plain = odd_gpt()
    if recomputed:
        model.head.register_forward_hook(lambda *_: None)
    inputs, targets = torch.randint(1031, (2, 3, 12))
    task = NextToken(chunk=17)
    task(model, (inputs, targets))
    compiled = torch.compile(lambda batch: task(model, batch), dynamic=False)
    for gradients in (True, False):
        for unlabelled in (0, 3, 11, 12):
            given = targets.masked_fill(torch.arange(12) < unlabelled, -100)
            with torch.set_grad_enabled(gradients):
                assert_plain(compiled((inputs, given)), model, plain, inputs, given)
    assert shapes == [17, 17]


COUNTED = """
import torch
from onward import Data
from onward.recipes.next_token import NextToken

def data(packed):
    ids = torch.arange(64).view(8, 8)
    positions = [(ids % 4)] * packed
    rows = zip(ids, ids.masked_fill(ids % 8 < 3, -100), *positions)
    return Data(list(rows), info={"packed": packed})

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 4)
        self.head = torch.nn.Linear(4, 64)

    def forward(self, ids):
        return self.head(self.table(ids))

class Task(NextToken):
    def __call__(self, model, batch):
        if RELABELS:
            batch[1][:, :3].fill_(1)
        rows = []
        with model.head.register_forward_hook(lambda *given: rows.append(given[-1].size(1))):
            loss = super().__call__(model, batch)
        loss.metrics = {"rows": (sum(rows[1:]), 1), "labelled": (loss.count, 1)}
        return loss
"""


@pytest.mark.slow
@pytest.mark.needs_torch("2.10")
@pytest.mark.parametrize(
    ("packed", "relabels", "rows"), [(False, False, 10), (True, False, 10), (False, True, 16)]
)
def test_a_device_skips_unlabelled_tokens_and_is_not_asked_which(project, packed, relabels, rows):
    """Packed, each document gets a row of its own. Targets that were changed on the device are all scored."""
    (project / "counted.py").write_text(COUNTED.replace("RELABELS", str(relabels)))
    (project / "conf/experiment/counted.yaml").write_text(
        "model: {_target_: counted.Model}\ntask: {_target_: counted.Task}\n"
        f"data: {{_target_: counted.data, packed: {packed}}}"
    )
    words = ["experiment=counted", "duration=5", "batch_size=4", "micro_batch_size=2", "mlflow.live=false"]
    counting = ["run.dir=out", "+hooks.waits._target_=waits.Waits", "log.every=1"]
    project.onward("train", *words, *counting, env=simulated.ENVIRONMENT)
    assert sum(json.loads((project / "out/waits_0.json").read_text()).values()) == 1
    logged = curves(project / "out")
    assert set(logged["train/rows"].values()) == set(logged["train/labelled"].values()) == {rows}


@pytest.mark.parametrize("kind", ["tied", "capped", "lora on the head", "a weight after the head"])
def test_log_probabilities_in_chunks_are_the_plain_ones(kind):
    model = {**CHUNKED, **WHOLE}[kind]()
    inputs, targets, factors = torch.randint(264, (3, 3, 12), generator=torch.Generator().manual_seed(0))
    targets[:, :4] = targets[1, 9:] = -100
    weights = [each for each in model.parameters() if each.requires_grad]
    logits = getattr(output := model(inputs), "logits", output)
    expected = -F.cross_entropy(logits.transpose(1, 2) / 0.7, targets, reduction="none")
    task = NextToken(chunk=5)
    task.log_probs(model, inputs, targets)
    with Largest() as largest:
        ours = task.log_probs(model, inputs, targets, 0.7)
        gradients = torch.autograd.grad((ours * factors).mean(), weights)
    torch.testing.assert_close(ours, expected)
    plain = torch.autograd.grad((expected * factors).mean(), weights)
    torch.testing.assert_close(gradients, plain, rtol=1e-3, atol=1e-3)
    assert largest.rows == (5 if kind in CHUNKED else 36)
