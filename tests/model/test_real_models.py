"""What real models, tasks and hooks do beyond a plain forward pass, against hand-written loops and unbroken runs."""

import collections
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import TensorDataset

from onward import Data, Hook, InputError
from onward.hooks.ema import EMA
from support import assert_same, curves, weights
from support.training import Calls, fit, pause_at, paused

X = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
PLAIN = {"optimizer": {"_target_": torch.optim.SGD}, "scheduler": "constant", "clip_norm": None}


def rows(x=X):
    return Data(TensorDataset(x[:12]), TensorDataset(X[12:]), order=lambda epoch, generator: range(12))


def task(model, batch):
    return (model(batch[0]) - batch[0].flip(1)).square().mean()


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 6))


def train(run, make, hooks=(), **settings):
    given = {"model": layers(), "data": rows(), "task": task, "eval": {"every": 4}, **make(), **settings}
    return fit(run, **{**given, "hooks": [*given.get("hooks", []), *hooks]})


def assert_resumes(make):
    train("unbroken", make)
    for step in (3, 7):
        with paused():
            train("broken", make, [pause_at(step)])
    train("broken", make)
    assert_same("broken", "unbroken")


def assert_equals_a_hand_written_loop(model, after_step=lambda model: None, **settings):
    twin = copy.deepcopy(model).train()
    optimizer = (torch.optim.Adam if settings else torch.optim.SGD)(twin.parameters(), lr=1e-2)
    for step in range(1, 11):
        optimizer.zero_grad()
        task(twin, [X[:12].split(4)[(step - 1) % 3]]).backward()
        optimizer.step()
        after_step(twin)
        if step % 4 == 0:
            expected = task(twin.eval(), [X[12:]]).item()
            twin.train()
    hook = Calls(after_step=lambda trainer: after_step(trainer.model))
    train("run", dict, [hook], model=model, **{**PLAIN, **settings})
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert curves("run")["val/loss"][8] == pytest.approx(expected, rel=1e-5)


class Caching(nn.Linear):
    """Evaluates with a copy of its weight, which only `train` drops."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = self.weight.detach().clone()
        return x @ (self.weight if self.cache is None else self.cache) + self.bias


class StillNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("kind", [lambda: Caching(6, 6), lambda: StillNorm(6)])
def test_a_modules_own_train_method_is_obeyed(kind):
    assert_equals_a_hand_written_loop(layers(kind()))


def transpose_in_memory(model):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


def test_a_hook_that_changes_a_weights_layout_does_not_mislead_the_fused_optimizer():
    assert_equals_a_hand_written_loop(layers(), transpose_in_memory, optimizer={"_target_": torch.optim.Adam})


def test_numpy_and_torch_draw_independently():
    same = []

    def drawing(model, batch):
        same.append(np.random.randint(4) == torch.randint(4, ()).item())
        return task(model, batch)

    train("run", dict, task=drawing, duration=100, eval={"every": None})
    assert 10 < sum(same) < 45


class Buffered(nn.Module):
    """`update(self, x)` sets buffers as it likes, and returns something to add to `x`."""

    def __init__(self, update, persistent=True, **buffers):
        super().__init__()
        self.update = update
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=persistent)

    def forward(self, x):
        return (x + self.update(self, x.detach())).float()


def carry(self, x):
    self.a = x.mean(0) + (0 if self.a is None else self.a / 2)
    return self.a


def carry_in_place(self, x):
    return self.a.lerp_(x.mean(0), 0.5).clone()


def carry_two(self, x):
    self.b = self.b * 0.9 + x.mean(0)
    return carry(self, x) - self.b


def register(self, x):
    if not hasattr(self, "a"):
        self.register_buffer("a", x.mean(0))
    return self.a


def stretch(self, x):
    """As rotary positions do for a longer input, which here is one in evaluation."""
    length = 1 if self.training else 2
    if length > self.length or length == 1 < self.length:
        self.a, self.length = torch.full((6,), length / 3), length
    return self.a


def fit_to_batch(self, x):
    if self.rows != len(x):
        self.a, self.rows = torch.ones_like(x), len(x)
    return self.a


def graph(size):
    edges = torch.randint(6, (2, 40), generator=torch.Generator().manual_seed(0))
    return torch.sparse_coo_tensor(edges, X.flatten()[:40], (size, 6), check_invariants=True)


BUFFERED = {
    "promoted": lambda: Buffered(lambda self, x: carry(self, x.double() / 3), a=torch.zeros(6)),
    "from one tensor": lambda: Buffered(carry_two, **dict.fromkeys("ab", torch.zeros(6))),
    "expanded": lambda: Buffered(lambda self, x: self.a, a=torch.arange(6.0).expand(4, 6)),
    "registered late": lambda: Buffered(register),
    "not persistent": lambda: Buffered(carry, False, a=torch.zeros(6)),
    "sparse": lambda: Buffered(lambda self, x: torch.sparse.mm(self.a, x.T).T, a=graph(6)),
    "sparse and huge": lambda: Buffered(lambda self, x: 0, False, a=graph(10**12)),
    "compressed": lambda: Buffered(lambda self, x: (self.a @ x.T).T, a=graph(6).coalesce().to_sparse_csr()),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", BUFFERED)
def test_buffers_of_every_kind_resume(kind):
    assert_resumes(lambda: {"model": layers(BUFFERED[kind]())})


def noting(module, **attributes):
    vars(module).update(attributes)
    return layers(module)


def test_a_cache_and_the_attribute_that_describes_it_are_rolled_back_together():
    train(
        "run",
        dict,
        model=noting(Buffered(stretch, False, a=torch.full((6,), 1 / 3)), length=1),
        lr=0,
        batch_size=8,
    )
    assert len(set(curves("run")["val/loss"].values())) == 1


@pytest.mark.parametrize("size", [5, "auto"])  # with auto, as on a GPU, the trial evaluation is not forked
def test_a_cache_and_the_attribute_that_describes_it_resume_together(size):
    def make():
        model = noting(Buffered(fit_to_batch, False, a=torch.ones(5, 6)), rows=5)
        return {"model": model, "batch_size": 5, "micro_batch_size": size}

    assert_resumes(make)


def test_a_buffer_that_a_hook_empties_resumes_empty():
    empty = Calls(after_step=lambda trainer: trainer.state.step % 3 or setattr(trainer.model[1], "a", None))
    assert_resumes(lambda: {"model": layers(Buffered(carry, a=torch.ones(6))), "hooks": [empty]})


@pytest.mark.parametrize("update", [carry, carry_in_place])
def test_evaluation_and_a_dropped_batch_leave_no_trace_in_a_buffer_that_is_not_persistent(update):
    spoilt = X.clone()
    spoilt[5] = torch.nan
    for every in (2, 5):
        model = layers(Buffered(update, False, a=torch.zeros(6)))
        trainer = train(f"every_{every}", dict, model=model, data=rows(spoilt), eval={"every": every})
        assert trainer.state.step == 10 and trainer.state.dropped
    torch.testing.assert_close(weights("every_2"), weights("every_5"), rtol=0, atol=0)


class Centred(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6), persistent=persistent)

    def forward(self, model, batch):
        assert self.training == model.training
        if self.training:
            self.centre = self.centre.lerp(batch[0].mean(0), 0.5)
        return task(model, [batch[0] - self.centre])


@pytest.mark.parametrize("persistent", [True, False])
def test_a_tasks_buffers_resume_and_outlive_a_dropped_batch(persistent):
    spoilt = X.clone()
    spoilt[5] = torch.nan
    assert_resumes(lambda: {"task": Centred(persistent), "data": rows(spoilt)})


@pytest.mark.parametrize(
    "layer", [lambda: nn.BatchNorm1d(6), lambda: parametrizations.spectral_norm(nn.Linear(6, 6))]
)
def test_recomputing_changes_no_bit_of_a_block_with_buffers(layer):
    for recompute in (False, True):
        torch.manual_seed(0)
        model = layers(nn.Sequential(layer(), nn.Tanh()))
        train(str(recompute), dict, model=model, memory={"recompute": recompute, "blocks": ["1"]})
    assert_same("True", "False")


class Noisy:
    noise, fingerprint = 0.0, "noisy"

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (X[index] + self.noise * torch.randn(6),)


CURRICULUM = Calls(before_epoch=lambda trainer: setattr(trainer.data.train, "noise", trainer.state.epoch))


def test_workers_see_what_a_hook_does_to_the_dataset_between_epochs():
    for workers in (0, 1):
        train(str(workers), dict, [CURRICULUM], data=Data(Noisy()), workers=workers)
    assert_same("0", "1")


class Prepares(Hook):
    def __init__(self, factor):
        self.factor = factor

    def before_fit(self, trainer):
        trainer.model[0].requires_grad_(False)
        trainer.model[2].weight.data.mul_(self.factor)
        trainer.model[1].running_mean.fill_(1)
        trainer.log({"note": "prepared"})

    def after_step(self, trainer):
        if trainer.state.step == 2:
            trainer.model[0].requires_grad_(True)


@pytest.mark.parametrize("factor", [0.5, 1])
def test_what_before_fit_does_to_the_model_is_not_done_again_on_resume(factor):
    assert_resumes(lambda: {"model": layers(nn.BatchNorm1d(6)), "hooks": [Prepares(factor)]})
    assert len(list(Path("broken/media/note").iterdir())) == 1


def test_an_average_starts_from_the_prepared_weights_whatever_the_order_of_hooks():
    for order in (1, -1):
        train(str(order), dict, [EMA(warmup=0), Prepares(0.5)][::order], model=layers(nn.BatchNorm1d(6)))
    assert_same("1", "-1")


class Curriculum(Noisy):
    def set_epoch(self, epoch):
        self.noise = epoch


class NoisyStream(torch.utils.data.IterableDataset):
    noise, position = 0.0, 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield (X[self.position] + self.noise * torch.randn(6),)
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "noise": self.noise}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_dataset_is_told_its_epoch_also_on_resume():
    assert_resumes(lambda: {"data": Data(Curriculum())})
    train("by_hook", dict, [CURRICULUM], data=Data(Noisy()))
    assert_same("by_hook", "unbroken")


def test_a_streams_saved_state_does_not_undo_what_a_hook_sets_for_the_next_epoch():
    assert_resumes(lambda: {"data": Data(NoisyStream()), "hooks": [CURRICULUM]})


def test_spans_that_need_a_streams_length_are_named(capsys):
    train("run", dict, data=Data(NoisyStream()), scheduler={"warmup": "1ep"}, log={"every": "0.5ep"})
    assert "counted for log.every, scheduler.warmup" in capsys.readouterr().err


def test_parameters_that_come_too_late_are_named(capsys):
    with pytest.raises(InputError, match=r"gained 2\.weight"):
        train("grown", dict, [Calls(before_fit=lambda trainer: trainer.model.append(nn.Linear(6, 6)))])
    hook = Calls(after_step=lambda trainer: prune.l1_unstructured(trainer.model[0], "weight", 0.1))
    train("pruned", dict, [hook], duration=1)
    assert "gained 0.weight_orig" in capsys.readouterr().err


def test_sparse_gradients_are_clipped_by_value_and_their_momentum_resumes():
    def make():
        torch.manual_seed(0)
        return {
            "model": nn.EmbeddingBag(5, 6, sparse=True),
            "task": lambda model, batch: (model(batch[0].abs().long()) - batch[0]).square().sum(),
            "optimizer": {"_target_": torch.optim.SGD, "momentum": 0.9},
            "clip_norm": None,
            "clip_value": 0.1,
        }

    assert_resumes(make)
    before, after = make()["model"].weight, train("one", make, duration=1, scheduler="constant").model.weight
    assert (after - before).abs().max().item() == pytest.approx(1e-2 * 0.1, rel=1e-3)


Pair = collections.namedtuple("Pair", "tensor kind")


class Holds(Hook):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_state_keeps_its_layout_and_fields_or_is_refused_at_the_start():
    with paused():
        train("run", dict, [Holds(Pair(X.T, torch.bfloat16)), pause_at(1)])
    train("run", dict, [hook := Holds(None)])
    assert hook.state.kind is torch.bfloat16 and hook.state.tensor.stride() == X.T.stride()
    assert hook.state.tensor.equal(X.T)
    with pytest.raises(InputError, match="defaultdict"):
        train("other", dict, [Holds(collections.defaultdict(lambda: 1))])
