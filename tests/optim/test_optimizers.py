"""Optimizers of every habit, each against the loop that its users write."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from onward import Data, InputError
from support import assert_same, curves, weights
from support.plain_loop import AS_GIVEN, assert_trains_as, batches, data, loss, network, plain_loop
from support.training import Calls, fit, pause_at, paused


def assert_resumes(build=network, **settings):
    settings = {**AS_GIVEN, **settings}
    fit("unbroken", build(), data(), loss, **settings)
    for step in (2, 5):
        with paused():
            fit("broken", build(), data(), loss, [pause_at(step)], **settings)
    fit("broken", build(), data(), loss, **settings)
    assert_same("broken", "unbroken")


@pytest.mark.parametrize(
    "cut",
    [
        lambda w: w.repeat(1, 2)[:, ::2],
        lambda w: w.repeat(2, 1).T.contiguous().T[:5],
        lambda w: w.T.contiguous().T,
    ],
    ids=["strided", "rows of a transpose", "transposed"],
)
def test_a_parameter_of_any_layout_gets_plain_adamws_updates(cut):
    def build():
        model = network()
        model[0].weight = nn.Parameter(cut(model[0].weight.detach()))
        return model

    reference = build()
    plain_loop(reference, AdamW(reference.parameters(), 1e-2, weight_decay=0))
    assert_trains_as(reference, build(), optimizer={"weight_decay": 0})


def test_fusing_is_kept_where_it_is_sound_and_refused_where_it_is_not():
    from onward.optim.optimizers import can_fuse

    flat = torch.zeros(8)
    assert can_fuse([nn.Parameter(flat[:4]), nn.Parameter(flat[4:].view(2, 2).T)])
    assert not can_fuse([nn.Parameter(flat[:5]), nn.Parameter(flat[4:])])
    assert not can_fuse([nn.Parameter(flat.long(), requires_grad=False)])
    model = network()
    model[0].bias = nn.Parameter(torch.zeros(10).double()[::2])
    with pytest.raises(InputError, match="slice"):
        fit("run", model, data(), loss, optimizer={"fused": True})


def test_a_gradient_that_a_hook_lays_out_anew_is_read_right():
    def transpose(trainer):
        weight = trainer.model[0].weight
        weight.grad = weight.grad.T.contiguous().T

    reference = network()
    plain_loop(reference, AdamW(reference.parameters(), 1e-2, weight_decay=0))
    assert_trains_as(reference, hooks=[Calls(before_update=transpose)], optimizer={"weight_decay": 0})


def test_a_sparse_gradient_under_a_dense_optimizer_is_refused_with_the_cure():
    with pytest.raises(InputError, match="SparseAdam"):
        fit("run", nn.Embedding(8, 2, sparse=True), Data(range(8)), lambda model, batch: model(batch).sum())


@pytest.mark.parametrize("clipping", [{"clip_norm": 1.0}, {"clip_value": 0.01}])
def test_lbfgs_sees_the_true_gradient_of_each_loss(clipping, capsys):
    def heavy(model, batch):
        return 100 * loss(model, batch)

    chosen = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    reference = network(norm=True)
    plain_loop(reference, chosen(reference.parameters(), lr=1), task=heavy, closure=True, steps=4)
    assert_trains_as(
        reference, network(norm=True), task=heavy, optimizer=chosen, lr=1, duration=4, **clipping
    )
    assert "not clipped" in capsys.readouterr().out


class SAM(Optimizer):
    """It moves the weights through `.data`, and its `state_dict` knows nothing of the optimizer inside."""

    def __init__(self, params, base_optimizer, rho=0.05, **arguments):
        super().__init__(params, arguments)
        self.rho = rho
        self.base = base_optimizer(self.param_groups, **arguments)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        assert closure is not None
        found = [each for group in self.param_groups for each in group["params"]]
        norm = torch.cat([each.grad.flatten() for each in found]).norm()
        moves = [each.grad * self.rho / norm for each in found]
        for each, move in zip(found, moves, strict=True):
            each.data.add_(move)
        closure()
        for each, move in zip(found, moves, strict=True):
            each.data.sub_(move)
        self.base.step()


@pytest.mark.parametrize("base", [SGD, "torch.optim.SGD", {"_target_": "torch.optim.SGD"}])
def test_sam_gets_its_closure(base):
    reference = network()
    plain_loop(reference, SAM(reference.parameters(), SGD, lr=1e-2, momentum=0.9), closure="second")
    chosen = {"_target_": SAM, "base_optimizer": base, "momentum": 0.9}
    assert_trains_as(reference, optimizer=chosen, micro_batch_size=3)


def test_sam_resumes_with_the_state_and_rate_of_the_optimizer_inside():
    assert_resumes(optimizer=partial(SAM, base_optimizer=AdamW), scheduler="cosine")


def test_an_optimizer_that_only_asks_for_its_gradients_costs_no_second_pass():
    class Polite(SGD):
        def step(self, closure=None):
            losses.append(closure().item())
            super().step()

    def halve(trainer):
        for each in trainer.model.parameters():
            each.grad /= 2

    losses = []
    passes = []
    reference = network()
    plain_loop(reference, SGD(reference.parameters(), 0.5e-2))
    model = network()
    model.register_forward_hook(lambda module, *_: passes.append(module.training))
    assert_trains_as(reference, model, optimizer=Polite, hooks=[Calls(before_update=halve)])
    assert sum(passes) == 9 and losses == pytest.approx(list(curves("run")["train/loss"].values()))


@pytest.mark.parametrize(
    ("change", "through_torch"),
    [
        (lambda each: each.grad.sign_(), True),
        (lambda each: each.grad.sign_(), False),
        (lambda each: setattr(each, "grad", each.grad.sign()), True),
        (lambda each: each.mul_(0.9), True),
    ],
    ids=["gradient", "gradient, for another base", "new gradient", "weights"],
)
def test_what_a_subclass_does_before_it_passes_the_closure_on_is_kept(change, through_torch):
    class Base(SGD):
        def step(self, closure=None):
            if closure is not None:
                closure()
            super().step()

    class Changing(SGD if through_torch else Base):
        def step(self, closure=None):
            with torch.no_grad():
                for each in (each for group in self.param_groups for each in group["params"]):
                    change(each)
            return super().step(closure)

    reference = network()
    optimizer = Changing(reference.parameters(), 1e-2)
    for batch in batches(9):
        reference.zero_grad()
        loss(reference, batch).backward()
        optimizer.step()
    assert_trains_as(reference, network(), optimizer=Changing)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_closure_brings_back_gradients_that_the_optimizer_cleared(set_to_none):
    class Clearing(SGD):
        def step(self, closure=None):
            self.zero_grad(set_to_none)
            return super().step(closure)

    reference = network()
    plain_loop(reference, SGD(reference.parameters(), 1e-2))
    assert_trains_as(reference, network(), optimizer=Clearing)


def test_a_factory_of_model_params_gets_parameters():
    reference = network()
    plain_loop(reference, SGD(reference.parameters(), 1e-2))
    factories = [
        lambda model_params, lr: SGD(model_params, lr),
        lambda optimizer_groups, lr: SGD(optimizer_groups, lr),
    ]
    for index, factory in enumerate(factories):
        model = network()
        fit(str(index), model, data(), loss, **{**AS_GIVEN, "optimizer": factory})
        torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_closure_leaves_the_gradients_of_other_components_alone():
    reference = network()
    first = SAM(reference[0].parameters(), SGD, lr=1e-2)
    second = SGD(reference[2].parameters(), 1e-2)
    for batch in batches(9):
        reference.zero_grad()
        loss(reference, batch).backward()
        kept = [each.grad.clone() for each in reference[2].parameters()]
        first.step(lambda batch=batch: (reference.zero_grad(), loss(reference, batch).backward()))
        for each, gradient in zip(reference[2].parameters(), kept, strict=True):
            each.grad = gradient
        second.step()
    components = {"first": {"match": "0.*", "optimizer": partial(SAM, base_optimizer=SGD)}}
    assert_trains_as(reference, optimizer="sgd", components=components)


class Lookahead:
    """No subclass of Optimizer. It copies the weights at once, and saves only the state of the one inside."""

    def __init__(self, optimizer, k=3):
        self.optimizer = optimizer
        self.k = k
        self.count = 0
        self.param_groups = optimizer.param_groups
        self.state = {p: {"slow": p.detach().clone()} for group in self.param_groups for p in group["params"]}

    def step(self, closure=None):
        self.optimizer.step(closure)
        self.count += 1
        for each, state in self.state.items() if self.count % self.k == 0 else ():
            each.data.copy_(state["slow"].lerp_(each.data, 0.5))

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def test_a_wrapper_starts_from_the_loaded_weights_and_resumes():
    reference = network(seed=1)
    torch.save(reference.state_dict(), "start.pt")
    plain_loop(reference, Lookahead(AdamW(reference.parameters(), 1e-2, weight_decay=0)))
    chosen = {"_target_": Lookahead, "optimizer": {"_target_": AdamW, "weight_decay": 0}}
    assert_trains_as(reference, optimizer=chosen, init={"path": "start.pt"})
    assert_resumes(optimizer=chosen, scheduler="cosine")


@pytest.mark.parametrize("name", ["AdamW", pytest.param("Muon", marks=pytest.mark.needs_torch("2.9"))])
def test_a_subclass_is_treated_as_its_base(name):
    base = getattr(torch.optim, name)

    class Mine(base):
        def __init__(self, params, **arguments):
            super().__init__(params, **arguments)

    for run, chosen in (("base", base), ("mine", Mine)):
        fit(run, network(), data(), loss, optimizer=chosen, **AS_GIVEN)
    torch.testing.assert_close(weights("mine"), weights("base"), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("no_decay", "listed", "exempt"),
    [
        (None, None, {"0.bias", "2.bias"}),
        (None, {"0.weight"}, {"0.weight", "0.bias", "2.bias"}),
        ([], {"0.weight"}, set()),
        ("2.*", None, {"2.weight", "2.bias"}),
    ],
)
def test_what_is_decayed(no_decay, listed, exempt):
    reference = network()
    groups = [
        {"params": p, "weight_decay": 0.3 * (name not in exempt)} for name, p in reference.named_parameters()
    ]
    plain_loop(reference, SGD(groups, 1e-2))
    model = network()
    if listed:
        model.no_weight_decay = lambda: listed
    assert_trains_as(reference, model, optimizer={"_target_": SGD, "weight_decay": 0.3, "no_decay": no_decay})


def by_layer(model, lr):
    return SGD([{"params": model[0].parameters(), "lr": lr / 10}, {"params": model[2].parameters()}], lr, 0.9)


@pytest.mark.parametrize("components", [{}, {"head": {"match": "2.*"}}])
def test_a_factory_takes_the_model_and_owns_its_groups(components):
    reference = network()
    optimizer = by_layer(reference, 1e-2)
    plain_loop(reference, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 18).step)
    linear = {"_target_": "onward.schedules.linear", "floor": 0.5}
    assert_trains_as(reference, optimizer=by_layer, scheduler=linear, components=components)
    assert max(curves("run")["lr/head" if components else "lr/default"].values()) == 1e-2


class NeedsLoss(SGD):
    def step(self, loss):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (partial(SGD, 0.1), "positional"),
        (lambda params: SGD(params), "take lr"),
        ({"no_decay": ["0.wieght"]}, r"0\.weight"),
        ({"_target_": by_layer, "no_decay": []}, "own groups"),
        (Lookahead, r"optimizer\.optimizer"),
        ({"_target_": Lookahead, "optimizer": {"_target_": SGD, "lr": 5}}, "Set lr"),
        (NeedsLoss, "needs loss"),
    ],
)
def test_what_cannot_arrive_is_refused(optimizer, words):
    with pytest.raises(InputError, match=words):
        fit("run", network(), data(), loss, optimizer=optimizer)


class Averaged(SGD):
    """Evaluates at a mix of the weights and their start. As in the schedule-free ones, the way back rounds."""

    training = False

    def _move(self, training, weight):
        for each, state in self.state.items() if training != self.training else ():
            each.data.lerp_(state["start"], weight)
        self.training = training

    def train(self):
        self._move(True, 1 - 1 / 0.7)

    def eval(self):
        self._move(False, 0.3)

    def step(self):
        assert self.training
        for each in self.param_groups[0]["params"]:
            self.state[each].setdefault("start", each.detach().clone())
        super().step()


def test_an_optimizer_with_modes_is_evaluated_and_saved_in_eval_mode():
    def look(trainer):
        with trainer.evaluating(), trainer.evaluating():
            seen.append(copy.deepcopy(trainer.model.state_dict()))

    seen = []
    reference = network()
    optimizer = Averaged(reference.parameters(), 1e-2)
    optimizer.train()
    plain_loop(reference, optimizer)
    optimizer.eval()
    chosen = partial(Averaged, no_decay=[])
    for _ in ("trains", "has already finished"):
        model = network()
        assert_trains_as(reference, model, optimizer=chosen, hooks=[Calls(after_step=look)])
        for held in (model.state_dict(), seen[-1]):
            torch.testing.assert_close(held, reference.state_dict(), rtol=0, atol=1e-12)
    assert curves("run")["val/loss"][9] == pytest.approx(
        loss(reference, data().val.tensors).item(), abs=1e-12
    )
    assert_resumes(optimizer=chosen, eval={"every": None})
    torch.testing.assert_close(weights("unbroken"), weights("run"), rtol=0, atol=0)
