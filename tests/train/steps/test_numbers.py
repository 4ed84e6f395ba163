"""The update against a hand-written loop, and the rates against closed forms."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset, default_collate

from onward import Data, InputError, Loss
from onward.errors import RunError
from support import curves, record, saved_steps, weights
from support.project import mine
from support.training import Calls, fit, net


def in_order(size=10):
    return Data(mine.Points(size), order=lambda epoch, generator: range(size))


def by_hand(model, optimizer, steps, *, scheduler=None, clip=lambda parameters: None, skip=()):
    """Batches of 4, 4 and 2, with the loss averaged over each batch's unmasked targets."""
    points, losses = mine.Points(10), []
    for index in (each for each in range(steps) if each not in skip):
        batch = default_collate([points[i] for i in range(index % 3 * 4, min(10, index % 3 * 4 + 4))])

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = (model(batch["x"].double()) - batch["y"].double())[batch["mask"]].square().mean()
            loss.backward()
            clip(model.parameters())
            return loss

        losses.append(optimizer.step(closure).item())
        if scheduler:
            scheduler.step()
    return losses


def decay_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]


def assert_close(run, model):
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=1e-9)


EXACT = {"precision": "fp64", "scheduler": "constant", "clip_norm": None}


@pytest.mark.parametrize("micro", [None, 1, 3])
@pytest.mark.parametrize("clipping", [{}, {"clip_norm": 0.5}, {"clip_value": 0.05}])
def test_training_equals_a_hand_written_loop(micro, clipping):
    reference = net(dropout=0).double()
    clip = {
        "": lambda parameters: None,
        "clip_norm": partial(nn.utils.clip_grad_norm_, max_norm=0.5),
        "clip_value": partial(nn.utils.clip_grad_value_, clip_value=0.05),
    }["".join(clipping)]
    losses = by_hand(
        reference, torch.optim.AdamW(decay_groups(reference), 1e-2, weight_decay=0.1), 10, clip=clip
    )
    settings = {**EXACT, **clipping, "micro_batch_size": micro, "optimizer": {"weight_decay": 0.1}}
    fit("run", net(dropout=0), in_order(), **settings)
    assert_close("run", reference)
    assert list(curves("run")["train/loss"].values()) == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (torch.optim.Adam, partial(lr_scheduler.OneCycleLR, max_lr=0.03)),
        (partial(torch.optim.SGD, momentum=0.9), partial(lr_scheduler.MultiStepLR, milestones=[2, 5])),
        (torch.optim.RMSprop, partial(lr_scheduler.ExponentialLR, gamma=0.9)),
        (partial(torch.optim.LBFGS, max_iter=3), partial(lr_scheduler.StepLR, step_size=4)),
    ],
)
def test_any_torch_optimizer_and_scheduler_behave_as_by_hand(optimizer, scheduler):
    reference = net(dropout=0).double()
    theirs = optimizer(reference.parameters(), lr=1e-2)
    total = {"total_steps": 10} if scheduler.func is lr_scheduler.OneCycleLR else {}
    by_hand(reference, theirs, 10, scheduler=scheduler(theirs, **total))
    fit("run", net(dropout=0), in_order(), **{**EXACT, "optimizer": optimizer, "scheduler": scheduler})
    assert_close("run", reference)


@pytest.mark.needs_torch("2.9")
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    reference, tokens = copy.deepcopy(model), torch.arange(5)
    hidden = reference[1].weight
    rest = [
        group | {"params": [p for p in group["params"] if p is not hidden]}
        for group in decay_groups(reference)
    ]
    optimizers = [
        torch.optim.Muon([hidden], 1e-2, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 1e-2, betas=(0.9, 0.95)),
    ]
    nn.functional.cross_entropy(reference(tokens), tokens).backward()
    for optimizer in optimizers:
        optimizer.step()
    data = Data(TensorDataset(tokens), order=lambda *_: tokens)
    settings = {
        "optimizer": "muon",
        "scheduler": "constant",
        "clip_norm": None,
        "duration": 1,
        "batch_size": 5,
    }
    fit("run", model, data, lambda m, batch: nn.functional.cross_entropy(m(batch[0]), batch[0]), **settings)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def schedule(name, **more):
    return {"_target_": f"onward.schedules.{name}", "warmup": 4, **more}


@pytest.mark.parametrize(
    ("scheduler", "after_warmup"),
    [
        (schedule("constant"), lambda n: 1),
        (schedule("cosine"), lambda n: (1 + math.cos(math.pi * (n - 5) / 16)) / 2),
        (
            schedule("cosine", floor=0.1, warmup="20%"),
            lambda n: 0.1 + 0.45 * (1 + math.cos(math.pi * (n - 5) / 16)),
        ),
        (schedule("linear"), lambda n: 1 - (n - 5) / 16),
        (schedule("inverse_sqrt", floor=0.5), lambda n: max(0.5, math.sqrt(4 / n))),
        (schedule("wsd", decay=5), lambda n: min(1, (21 - n) / 5)),
    ],
)
@pytest.mark.parametrize("duration", [20, "4ep", "80samples", "80tokens"])
def test_the_logged_rates_equal_closed_forms(scheduler, after_warmup, duration):
    model, used = nn.Linear(1, 1, bias=False).double(), [0.0]
    nn.init.zeros_(model.weight)
    watch = Calls(after_step=lambda trainer: used.append(-model.weight.item() - sum(used)))
    settings = {
        "scheduler": scheduler,
        "duration": duration,
        "optimizer": "sgd",
        "clip_norm": None,
        "lr": 0.5,
    }
    fit("run", model, Data(range(20)), lambda model, batch: model.weight.sum(), [watch], **settings)
    expected = [0.5 * (n / 4 if n <= 4 else after_warmup(n)) for n in range(1, 21)]
    assert list(curves("run")["lr/default"].values()) == pytest.approx(expected, abs=1e-12)
    assert used[1:] == pytest.approx(expected, abs=1e-12)


def test_plateau_halves_the_rate_when_the_score_stalls():
    def flat(model, batch):
        return model.weight.sum() if model.training else torch.ones(())

    fit("run", nn.Linear(1, 1), Data(range(8), range(2)), flat, scheduler="plateau", eval={"every": 1}, lr=1)
    assert list(curves("run")["lr/default"].values()) == [1] * 4 + [0.5] * 3 + [0.25] * 3


@pytest.mark.parametrize(
    ("duration", "steps"), [(7, 7), ("2ep", 6), ("0.5ep", 2), ("1.3ep", 4), ("11samples", 4), ("20tokens", 4)]
)
def test_a_limit_ends_at_the_first_update_that_reaches_it(duration, steps):
    assert fit("run", data=in_order(), duration=duration).state.step == steps


def test_a_span_of_time_ends_the_run():
    state = fit("run", duration="0.3s", log={"every": None}).state
    assert 0.3 <= state.time < 5 and state.step > 1


def test_counters_and_intervals():
    state = fit("run", data=in_order(), duration=7, log={"every": "1ep"}).state
    assert (state.step, state.epoch, state.samples, state.tokens) == (7, 2, 24, 45)
    assert (state.epoch_step, state.epoch_samples, state.epoch_tokens) == (1, 4, 7)
    assert curves("run")["train/index"] == {3: 4.5, 6: 4.5, 7: 1.5}


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_shows_each_sample_once_in_a_new_order(drop_last):
    seen = []

    def task(model, batch):
        seen.extend(batch.tolist())
        return model.weight.sum()

    fit(
        "run", nn.Linear(1, 1), Data(range(10)), task, duration="2ep", drop_last=drop_last, micro_batch_size=3
    )
    length = 8 if drop_last else 10
    assert len(seen) == 2 * length and seen[:length] != seen[length:]
    assert len(set(seen[:length])) == len(set(seen[length:])) == length


def spoiling(bad, value):
    calls = iter(range(10**6))

    def task(model, batch):
        loss = mine.task(model, batch)
        if next(calls) not in bad:
            return loss
        return None if value is None else Loss(loss.total * value, loss.count)

    return task


@pytest.mark.parametrize("value", [math.nan, math.inf, None])
def test_a_bad_batch_is_dropped_and_all_else_stands_still(value, capsys):
    reference = net(dropout=0, batch_norm=True).double()
    optimizer = torch.optim.AdamW(decay_groups(reference), 1e-2)
    by_hand(reference, optimizer, 12, scheduler=lr_scheduler.StepLR(optimizer, 3), skip={2, 3})
    settings = {**EXACT, "scheduler": partial(lr_scheduler.StepLR, step_size=3)}
    fit("run", net(dropout=0, batch_norm=True), in_order(), spoiling({2, 3}, value), **settings)
    assert_close("run", reference)
    assert curves("run")["train/dropped_batches"][10] == 2
    assert "samples 8, 9" in capsys.readouterr().err


def test_past_the_cap_the_run_fails_with_its_last_good_state_and_can_be_mended():
    with pytest.raises(RunError, match="non_finite_retries"):
        fit("run", data=mine.data(val=0), task=spoiling(range(3, 99), math.nan), non_finite_retries=7)
    assert record("run")["status"] == "failed" and saved_steps("run") == [3]
    for run in ("run", "unbroken"):
        fit(run, data=mine.data(val=0), non_finite_retries=7)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_huge_finite_gradient_is_clipped_not_dropped():
    model = nn.Linear(4, 1, bias=False)
    before = model.weight.detach().clone()
    settings = {"optimizer": "sgd", "scheduler": "constant", "duration": 1, "lr": 1}
    fit("run", model, Data(range(4)), lambda model, batch: model.weight.sum() * 1e30, **settings)
    torch.testing.assert_close(model.weight.detach(), before - 0.5)
    assert curves("run")["train/grad_norm"][1] == pytest.approx(2e30)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision):
    dtypes, model = set(), net(dropout=0)
    model.head.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    whole = Data(mine.Points(8))
    settings = {"batch_size": 8, "micro_batch_size": 3, "non_finite_retries": 0, "optimizer": "sgd"}
    fit("half", model, whole, precision=precision, **settings)
    fit("full", net(dropout=0), whole, **settings)
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}
    for name in ("train/loss", "train/grad_norm", "lr/default"):
        assert curves("half")[name] == pytest.approx(curves("full")[name], rel=0.03)


def test_fp16_that_never_recovers_still_ends():
    with pytest.raises(RunError, match="in a row"):
        fit("run", task=spoiling(range(999), math.nan), precision="fp16")


def test_a_parameter_without_a_gradient_is_not_decayed():
    fit("run", optimizer={"weight_decay": 0.5})
    assert torch.equal(weights("run")["spare.weight"], net().spare.weight)


@pytest.mark.parametrize(
    ("task", "error", "words"),
    [
        (lambda model, batch: model(batch["x"]).sum().detach(), RunError, "no gradient"),
        (lambda model, batch: model(batch["x"]), InputError, "scalar"),
        (lambda model, batch: torch.empty(2**50), RunError, "micro_batch_size"),
    ],
)
def test_a_task_that_cannot_train_is_told_why(task, error, words):
    with pytest.raises(error, match=words):
        fit("run", task=task)
