"""`task=model_loss`, against the Trainer of transformers and against the whole batch at once."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from onward import Data, InputError
from onward.recipes.model_loss import ModelLoss
from support import assert_equal, assert_same, curves, hf_jobs, weights
from support.training import fit, pause_at, paused

PLAIN = {"optimizer": torch.optim.SGD, "scheduler": "constant", "lr": 0.1, "clip_norm": None}
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]


def ours(model, data, **settings):
    fit("out", model, data, ModelLoss(), **{**PLAIN, "batch_size": 8, "duration": 2, **settings})
    return model.state_dict()


def whole_batch(model, data):
    """The weights after two updates, and the loss before each."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(**data.collate(data.train), use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def theirs(kind, accumulation):
    data = hf_jobs.data(kind)
    arguments = transformers.TrainingArguments(
        "theirs",
        per_device_train_batch_size=8 // accumulation,
        gradient_accumulation_steps=accumulation,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(hf_jobs.model(kind), arguments, data.collate, data.train)
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize("kind", [each for each in hf_jobs.MODELS if each not in ("experts", "random_masks")])
def test_uneven_micro_batches_give_the_whole_batchs_update_and_loss(kind):
    expected, losses = whole_batch(hf_jobs.model(kind), hf_jobs.data(kind))
    # An answer may start in the padding, so its loss depends on the longest row.
    size = 8 if kind == "answers" else 3 if kind in ("regression", "multi_label") else 2
    found = ours(hf_jobs.model(kind), hf_jobs.data(kind), micro_batch_size=size, eval={"every": 1})
    assert_equal(dict(found), dict(expected), 1e-5)
    assert list(curves("out")["train/loss"].values()) == pytest.approx(losses, rel=1e-5)
    assert curves("out")["val/loss"][1] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "accumulation"), [("causal", 4), ("masked", 1), ("seq2seq", 1), ("sequence", 1), ("token", 1)]
)
def test_the_update_is_the_trainers(kind, accumulation):
    found = ours(hf_jobs.model(kind), hf_jobs.data(kind), micro_batch_size=2)
    assert_equal(dict(found), dict(theirs(kind, accumulation)), 1e-5)


@pytest.mark.slow
def test_a_routers_balancing_loss_is_trained_on_as_by_the_trainer():
    found = dict(ours(hf_jobs.model("experts"), hf_jobs.data("experts")))
    assert_equal(found, dict(theirs("experts", 1)), 1e-5)
    without = hf_jobs.model("experts")
    without.router_aux_loss_coef = 0.0
    with pytest.raises(AssertionError):
        assert_equal(found, dict(whole_batch(without, hf_jobs.data("experts"))[0]), 1e-4)


class Own(nn.Module):
    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(12, 12)
        self.shift = shift

    def forward(self, input_ids, labels, use_cache=None):
        logits = self.table(input_ids)[:, : input_ids.size(1) - self.shift]
        return SimpleNamespace(loss=F.cross_entropy(logits.mT, labels[:, self.shift :]))


@pytest.mark.parametrize("shift", [0, 1])
def test_a_users_own_model_is_weighted_by_the_labels_that_it_scores(shift):
    data = hf_jobs.data("causal")
    padded = data.collate
    data.collate = lambda rows: {key: padded(rows)[key] for key in ("input_ids", "labels")}
    expected, _ = whole_batch(Own(shift), data)
    found = ours(Own(shift), hf_jobs.data("causal"), micro_batch_size=2)  # it takes no attention_mask
    assert_equal(dict(found), dict(expected), 1e-6)


def test_a_classifier_logs_its_accuracy_and_predicts_logits():
    model, data = hf_jobs.model("sequence"), hf_jobs.data("sequence")
    trainer = fit("out", model, data, ModelLoss(), duration=1, micro_batch_size=3)
    batch = data.collate(data.val)
    logits = model.eval()(**batch).logits
    assert curves("out")["val/accuracy"][1] == (logits.argmax(1) == batch["labels"]).float().mean()
    assert_equal(torch.tensor([list(row["output"]) for row in trainer.predict("val")]), logits.detach(), 1e-5)


@pytest.mark.parametrize(("seed", "workers"), [(None, 0), (7, 0), pytest.param(7, 2, marks=EXHAUSTIVE)])
def test_a_collators_random_masks_resume_exactly(seed, workers):
    def train(run, *hooks):
        parts = hf_jobs.model("random_masks"), hf_jobs.data("random_masks", seed), ModelLoss()
        fit(run, *parts, hooks, duration=5, micro_batch_size=2, workers=workers, eval={"every": 2})

    train("unbroken", pause_at())
    with paused():
        train("broken", pause_at(3))
    train("broken", pause_at())
    assert_same("broken", "unbroken")


def test_batches_without_labels_or_names_are_refused():
    model, data = hf_jobs.model("causal"), hf_jobs.data("causal")
    with pytest.raises(InputError, match=r"no single \.loss for a batch of input_ids.*`labels`"):
        ModelLoss()(model, {"input_ids": data.collate(data.train)["input_ids"]})
    with pytest.raises(InputError, match="dicts of the model's arguments, but got a list"):
        fit("out", model, Data([(torch.ones(2), 1)] * 4), ModelLoss())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("masked", "strategy=ddp"),
        *(pytest.param(each, "strategy=ddp", marks=EXHAUSTIVE) for each in ("causal", "seq2seq", "sequence")),
        pytest.param("causal", "strategy=fsdp", marks=EXHAUSTIVE),
    ],
)
def test_two_ranks_give_the_whole_batchs_update(project, kind, more):
    for group in ("model", "data"):
        (project / f"conf/{group}/hf.yaml").write_text(f"_target_: support.hf_jobs.{group}\nkind: {kind}\n")
    words = (
        "model=hf data=hf task=model_loss optimizer=sgd optimizer.momentum=0 optimizer.weight_decay=0 lr=0.1"
    )
    words += (
        " scheduler=constant scheduler.warmup=0 clip_norm=null batch_size=8 micro_batch_size=2 duration=2"
    )
    for each in project.start_ranks(2, "train", *words.split(), more, "run.dir=out", "mlflow.live=false"):
        each.wait(0)
    expected, _ = whole_batch(hf_jobs.model(kind), hf_jobs.data(kind))
    found = weights("out")
    assert_equal(found, {key: expected[key] for key in found}, 1e-5)
