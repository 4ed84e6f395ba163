"""`task=next_token` has the loss and gradients that a model of transformers gives itself."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from onward import Data, InputError
from onward.recipes.huggingface import causal_lm
from onward.recipes.next_token import NextToken
from support import curves
from support.architectures import MORE, USUAL, save_tiny, tiny_config
from support.training import fit

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft", reason="needs the hf extra")

DOCUMENTS = list(
    torch.randint(2, 256, (30,), generator=torch.Generator().manual_seed(0)).split([10, 4, 8, 8])
)
INPUTS = [ids[:-1] for ids in DOCUMENTS]
TARGETS = [torch.cat([torch.tensor([-100]), ids[2:]]) for ids in DOCUMENTS]  # as after a prompt


def padded(rows, value=0):
    return pad_sequence(list(rows), batch_first=True, padding_value=value)


def packed(rows, value=0):
    return padded([torch.cat(rows[:2]), torch.cat(rows[2:])], value)


PADDED = padded(INPUTS), padded(TARGETS, -100)
PACKED = packed(INPUTS), packed(TARGETS, -100), packed([torch.arange(len(each)) for each in INPUTS])


def own_loss(model, rows=slice(None)):
    """The library's own, with a row for each document."""
    inputs, targets = (each[rows] for each in PADDED)
    mask = padded(map(torch.ones_like, INPUTS))[rows]
    if has_auxiliary_loss(model):
        return model(inputs, attention_mask=mask, labels=inputs, shift_labels=targets).loss
    labels = F.pad(targets, (1, 0), value=-100)
    return model(padded(DOCUMENTS)[rows], attention_mask=F.pad(mask, (1, 0), value=1), labels=labels).loss


def has_auxiliary_loss(model):
    """An auxiliary loss would count one more position if the last target were an input."""
    return any(getattr(model.config, key, 0) for key in ("output_router_logits", "z_loss_coefficient"))


def gradients(loss, model):
    weights = [each for each in model.parameters() if each.requires_grad]
    found = torch.autograd.grad(loss, weights, materialize_grads=True, retain_graph=True)
    return torch.cat([each.flatten() for each in found])


def assert_own_loss(model):
    expected = own_loss(model)
    theirs = gradients(expected, model)
    for batch in (PADDED, PACKED):
        for chunk in (0, 5):
            loss = NextToken(chunk=chunk)(model, batch)
            assert loss.count == 22
            assert (loss.total / 22).item() == pytest.approx(expected.item(), rel=1e-5)
            assert (gradients(loss.total / 22, model) - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", [*USUAL, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE)])
def test_the_loss_and_its_gradients_are_the_model_s_own(family):
    assert_own_loss(causal_lm(save_tiny("base", family)))


@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
@pytest.mark.parametrize("rank", [0, 2])
def test_an_update_follows_the_own_loss_of_each_micro_batch_under_recompute(family, rank):
    def build():
        torch.manual_seed(0)
        return causal_lm("base", lora_rank=rank)

    save_tiny("base", family)
    expected = build()
    loss = (own_loss(expected, slice(2)) * 10 + own_loss(expected, slice(2, 4)) * 12) / 22
    step = gradients(loss, expected)
    model = build()
    rows = list(zip(*PACKED, strict=True))
    plain = {"optimizer": "sgd", "scheduler": "constant", "lr": 1.0, "clip_norm": None}
    sizes = {"duration": 1, "batch_size": 2, "micro_batch_size": 1}
    data = Data(rows, rows, info={"packed": True})
    fit("run", model, data, NextToken(0), memory={"recompute": True}, **plain, **sizes)
    pairs = zip(expected.parameters(), model.parameters(), strict=True)
    moved = torch.cat([(before - after).flatten() for before, after in pairs if before.requires_grad])
    assert (moved - step).norm() < 1e-3 * step.norm()
    logged = {name: values[1] for name, values in curves("run").items() if 1 in values}
    assert logged["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    entropy = F.cross_entropy(model(PADDED[0]).logits.transpose(1, 2), PADDED[1])
    assert logged["val/loss"] == pytest.approx(entropy.item(), rel=1e-5)
    if family == "mixtral":
        entropy = F.cross_entropy(expected(PADDED[0]).logits.transpose(1, 2), PADDED[1])
        assert logged["train/aux_loss"] == pytest.approx((loss - entropy).item(), rel=1e-4)
        assert logged["val/aux_loss"] > 0


@pytest.mark.parametrize("family", ["gemma3", "llama"])
def test_a_model_that_keeps_a_cache_trains_under_recompute(family):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
    expected = own_loss(model).item()
    fit(
        "run",
        model,
        Data(list(zip(*PADDED, strict=True))),
        NextToken(0),
        duration=1,
        memory={"recompute": True},
    )
    assert curves("run")["train/loss"][1] == pytest.approx(expected, rel=1e-5)


def test_a_mixture_of_experts_keeps_its_packs_and_chunks():
    task = NextToken(chunk=5)
    task(causal_lm(save_tiny("base", "mixtral")), PACKED)
    assert task._takes_packs and task._head


class Unmasked(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.layers = nn.Sequential(nn.Embedding(264, 8), layer, nn.Linear(8, 264))

    def forward(self, ids):
        return self.layers(ids)


class Smoothed(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids)
        if labels is not None:
            output.loss = F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.5)
        return output


UNSUITED = {
    "BertForMaskedLM sees": lambda: transformers.BertForMaskedLM(
        tiny_config("bert", is_decoder=False, initializer_range=0.02)
    ),
    "Gemma3ForCausalLM sees": lambda: transformers.Gemma3ForCausalLM(
        tiny_config("gemma3_text", use_bidirectional_attention=True)
    ),
    "Unmasked sees": Unmasked,
    "encoder-decoder": lambda: transformers.T5ForConditionalGeneration(
        tiny_config("t5", is_decoder=False, d_ff=8)
    ),
    "needs logits": lambda: transformers.LlamaModel(tiny_config("llama")),
    "logits of shape": lambda: transformers.LlamaForSequenceClassification(tiny_config("llama")),
    "vocabulary has 2 tokens": lambda: transformers.LlamaForTokenClassification(tiny_config("llama")),
    r"returns the model's \.loss": lambda: Smoothed(tiny_config("llama")),
}


@pytest.mark.parametrize("cause", UNSUITED)
def test_a_model_that_does_not_suit_the_task_is_refused(cause):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=cause):
        fit(
            "run",
            UNSUITED[cause](),
            Data(list(zip(*PADDED, strict=True)), info={"vocab_size": 264}),
            NextToken(0),
        )


@pytest.mark.parametrize(("family", "kind"), [("roberta", "encoder"), ("bart", "encoder-decoder")])
def test_an_encoder_is_refused_by_its_config(family, kind):
    tiny_config(family, is_decoder=False).save_pretrained("base")
    with pytest.raises(InputError, match=rf"is an {kind}\. "):
        causal_lm("base/config.json")


def test_lora_is_refused_on_a_base_without_a_head(caplog):
    transformers.LlamaForSequenceClassification(tiny_config("llama")).save_pretrained("base")
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        causal_lm("base", lora_rank=2)
    causal_lm("base")
    assert "so those start at random" in caplog.text


def test_lora_on_mamba_gives_the_reason_of_peft_and_targets_that_work():
    with pytest.raises(InputError, match="incompatible with Mamba") as refusal:
        causal_lm(save_tiny("base", "mamba"), lora_rank=2)
    targets = str(refusal.value).rpartition("choose from ")[2].rstrip(".").split(", ")
    assert "in_proj" in targets
    assert_own_loss(causal_lm("base", lora_rank=2, lora_targets=targets))
