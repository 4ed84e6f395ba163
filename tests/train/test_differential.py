"""Any drawn job ends with the weights and scores of the plain loop below, or is refused with an InputError.

ONWARD_EXAMPLES sets how many jobs are drawn, and ONWARD_SEED which. With the first, it prints the outcomes.
"""

import math
import os
import re
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from onward import Data, InputError, Loss
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from support import curves
from support.layers import KINDS, Stack, mean_error, samples
from support.training import fit, pause_at, paused

EXAMPLES = int(os.environ.get("ONWARD_EXAMPLES", 80))
SEED = int(os.environ.get("ONWARD_SEED", 0))
LR = 0.02
DECAY = {"weight_decay": 0.5}

# Every optimizer of torch.optim is drawn, with these arguments where it has an entry.
ARGUMENTS = {
    "ASGD": [DECAY, {"t0": 1}],
    "Adadelta": [DECAY, {"rho": 0.5}],
    "Adafactor": [DECAY, {}],
    "Adagrad": [DECAY, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}],
    "Adam": [DECAY, {"amsgrad": True}, {"foreach": True}],
    "AdamW": [DECAY, {"betas": (0.5, 0.9), "weight_decay": 0}],
    "Adamax": [DECAY, {}],
    "LBFGS": [{"max_iter": 2}, {"max_iter": 2, "line_search_fn": "strong_wolfe", "history_size": 2}],
    "Muon": [DECAY],
    "NAdam": [DECAY, {**DECAY, "decoupled_weight_decay": True}],
    "RAdam": [DECAY, {"betas": (0.5, 0.6)}],
    "RMSprop": [DECAY, {"momentum": 0.5, "centered": True}],
    "SGD": [DECAY, {"weight_decay": 0}, {"momentum": 0.9, "nesterov": True}],
}
OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
)


def warm_then_decay(optimizer):
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.25, total_iters=2),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, [2])


SCHEDULERS = {
    "constant": None,
    "cosine": None,
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "multi-step": partial(lr_scheduler.MultiStepLR, milestones=[1, 3], gamma=0.5),
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.7),
    "polynomial": partial(lr_scheduler.PolynomialLR, total_iters=6, power=2),
    "annealing": partial(lr_scheduler.CosineAnnealingLR, T_max=6),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=LR / 4, max_lr=LR, step_size_up=2, cycle_momentum=False),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=LR, total_steps=8, cycle_momentum=False),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.5),
    "sequential": warm_then_decay,
}

# The type that the model comes in, the `precision`, and the error allowed as a share of how far a tensor moves.
NUMBERS = {
    "float64": (torch.float64, "fp32", 1e-7),
    "cast to float64": (torch.float32, "fp64", 1e-7),
    "float32": (torch.float32, "fp32", 1e-3),
    "bf16 autocast": (torch.bfloat16, "bf16", 0.05),
    "fp16 autocast": (torch.float32, "fp16", 0.05),
    "bfloat16": (torch.bfloat16, "fp32", 0.05),
}
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Job:
    layers: list[str]
    numbers: str
    optimizer: str
    arguments: dict
    scheduler: str
    clip_norm: float | None
    clip_value: float | None
    length: int
    batch_size: int
    micro_batch_size: int | None
    drop_last: bool
    counted: bool  # the task returns a sum and a count that differs from sample to sample
    hooks: bool
    steps: int
    pause: int  # 0 for none

    def model(self):
        model = Stack(self.layers, NUMBERS[self.numbers][0])
        if self.optimizer == "SparseAdam":
            model.head.requires_grad_(False)
        return model

    def rows(self, dtype):
        return samples(self.length, dtype), samples(2, dtype, seed=1)

    def order(self, epoch, generator=None):
        return [(self.length - index + epoch) % self.length for index in range(self.length)]

    def task(self, model, batch):
        if not self.counted:
            return mean_error(model, batch)
        x, ids, y = batch
        mask = torch.arange(2) <= ids[:, None] % 2
        return Loss(((model(x, ids) - y) * mask).square().sum(), mask.sum())


def draw_job(random):
    """From a generator, since hypothesis's own choices come in runs of near copies, which cover few pairs."""
    pick = random.choice
    optimizer = pick(OPTIMIZERS)
    layers = random.choices([kind for kind in KINDS if "sparse" not in kind], k=pick([1, 2, 3]))
    arguments = pick(ARGUMENTS.get(optimizer, [{}]))
    if optimizer == "SparseAdam":
        layers = ["sparse gradient", pick(["frozen", "sparse gradient", "unused"])]
    elif random.random() < (0.7 if optimizer in ("SGD", "Adagrad") and arguments is not DECAY else 0.02):
        layers.append(pick(["sparse gradient", "sparse"]))  # which most optimizers refuse
    numbers = pick([*NUMBERS, "float64", "float64", "cast to float64", "float32"])
    # BatchNorm fails on one sample, which only a short last batch should bring about.
    sizes = [2, 4, 6] if "batch norm" in layers else range(1, 8)
    batch_size = pick(sizes)
    steps = pick(range(1, 7))
    return Job(
        layers=layers,
        numbers=numbers,
        optimizer=optimizer,
        arguments=arguments,
        scheduler=pick(list(SCHEDULERS)),
        clip_norm=pick([None, 0.3, 100.0]),
        clip_value=pick([None, None, 0.05]),
        length=pick(range(max(1, batch_size - 1), 15)),
        batch_size=batch_size,
        micro_batch_size=pick([None, None, *sizes[:4]]),
        drop_last=pick([False, False, True]),
        # Onward divides by an estimate of the count, so in fp16 it may overflow on another batch.
        counted=pick([False, True]) and numbers != "fp16 autocast",
        hooks=pick([False, False, True]),
        steps=steps,
        pause=pick([0, pick(range(steps))]),
    )


# With the seed mixed in, since hypothesis draws its favourite numbers under any seed.
JOBS = st.integers(0, 2**64).map(lambda number: draw_job(Random(f"{SEED} {number}")))


def make_optimizers(job, model):
    """By the manual: biases and gains are not decayed, and Muon leaves all but hidden matrices to AdamW."""

    def make(kind, parameters, arguments):
        groups = [{"params": parameters}]
        if arguments.get("weight_decay"):
            small = {"params": [each for each in parameters if each.ndim < 2], "weight_decay": 0}
            groups = [{"params": [each for each in parameters if each.ndim >= 2]}, small]
        return kind([group for group in groups if group["params"]], lr=LR, **arguments)

    if job.optimizer != "Muon":
        return [make(getattr(torch.optim, job.optimizer), list(model.parameters()), job.arguments)]
    named = dict(model.named_parameters())
    plain = [name for name, each in named.items() if not (each.is_complex() or each.is_sparse)]
    hidden = [name for name in plain if named[name].ndim == 2 and not re.search("head|table", name)]
    rest = make(
        torch.optim.AdamW, [each for name, each in named.items() if name not in hidden], job.arguments
    )
    return (
        [make(torch.optim.Muon, [named[name] for name in hidden], job.arguments), rest] if hidden else [rest]
    )


def batches(job, rows):
    length = job.length - (job.length % job.batch_size if job.drop_last else 0)
    if not length:
        raise ValueError("There is no batch.")
    for epoch in count():
        for indices in torch.tensor(job.order(epoch)[:length]).split(job.batch_size):
            yield [column[indices] for column in rows]


def dense(tensor):
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def clip(job, parameters):
    """As torch's two functions do, which take no sparse or complex gradients."""
    with_gradient = [each for each in parameters if each.grad is not None]
    if job.clip_norm:
        norm = math.hypot(*[dense(each.grad).norm().item() for each in with_gradient])
        for each in with_gradient:
            each.grad = each.grad * min(1, job.clip_norm / (norm + 1e-6))
    for each in with_gradient if job.clip_value else ():
        each.grad = each.grad.coalesce() if each.grad.is_sparse else each.grad.resolve_conj()
        dense(each.grad.values() if each.grad.is_sparse else each.grad).clamp_(
            -job.clip_value, job.clip_value
        )


def plain_loop(job, jitter=0.0):
    """The last weights, and the validation loss by step. `jitter` is noise in the gradients, like rounding."""
    dtype, precision, _ = NUMBERS[job.numbers]
    model = job.model()
    train, val = job.rows(dtype)
    if precision == "fp64":
        for each in model.double().parameters():
            each.data = each.data.cdouble() if each.is_complex() else each.data
        train, val = job.rows(torch.float64)
    elif precision in AUTOCAST:
        model.float()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizers = make_optimizers(job, model)
    schedulers = [SCHEDULERS[job.scheduler](each) for each in optimizers if SCHEDULERS[job.scheduler]]
    statistics = {name: each for name, each in model.named_buffers() if ".running_" in name}
    averaged = {**dict(model.named_parameters()), **statistics}
    average = {name: each.detach().clone() for name, each in averaged.items()}
    scale = 65536 if precision == "fp16" else 1

    def mean_loss(batch, differentiate=False):
        micros = list(zip(*[column.split(job.micro_batch_size or 99) for column in batch], strict=True))
        weights = [(1 + ids % 2).sum().item() if job.counted else len(ids) for _, ids, _ in micros]
        total = 0.0
        for micro, weight in zip(micros, weights, strict=True):
            with torch.autocast("cpu", AUTOCAST.get(precision), enabled=precision in AUTOCAST):
                output = job.task(model, micro)
            loss = output.total if job.counted else output
            loss = (loss.float() if loss.element_size() < 4 else loss) * (1 if job.counted else weight)
            total += loss.item() / sum(weights)
            if differentiate:
                found = torch.autograd.grad(loss * (scale / sum(weights)), parameters, allow_unused=True)
                for each, gradient in zip(parameters, found, strict=True):
                    if gradient is not None:
                        if jitter and not gradient.is_sparse:
                            gradient = gradient + jitter * scale * torch.randn_like(gradient)
                        each.grad = gradient / scale if each.grad is None else each.grad + gradient / scale
        return total

    def gradients(batch, keep_buffers):
        before = [each.clone() for each in model.buffers()]
        model.zero_grad()
        loss = mean_loss(batch, differentiate=True)
        finite = all(dense(each.grad).isfinite().all() for each in parameters if each.grad is not None)
        if not (finite and keep_buffers):
            for each, old in zip(model.buffers(), before, strict=True):
                each.copy_(old)
        return loss if finite else math.nan

    def back_off():
        nonlocal scale
        if scale == 1:
            raise FloatingPointError("It has diverged.")
        scale //= 2

    def closure(batch):
        while math.isnan(loss := gradients(batch, keep_buffers=True)):
            back_off()
        return loss

    @torch.no_grad()
    def evaluate():
        live = {name: each.data for name, each in averaged.items()}
        for name, each in averaged.items() if job.hooks else ():
            each.data = average[name].to(each.dtype)
        model.eval()
        parts = list(zip(*[column.split(job.batch_size) for column in val], strict=True))
        weights = [(1 + ids % 2).sum().item() if job.counted else len(ids) for _, ids, _ in parts]
        loss = sum(mean_loss(part) * weight for part, weight in zip(parts, weights, strict=True)) / sum(
            weights
        )
        model.train()
        for name, each in averaged.items():
            each.data = live[name]
        return loss

    scores = {}
    stream = batches(job, train)
    for step in range(1, job.steps + 1):
        while math.isnan(gradients(batch := next(stream), keep_buffers=job.optimizer != "LBFGS")):
            back_off()
        if job.scheduler == "cosine":  # with a warm-up of one update
            for group in (group for each in optimizers for group in each.param_groups):
                group["lr"] = LR * (1 + math.cos(math.pi * max(0, step - 2) / max(1, job.steps - 1))) / 2
        if job.optimizer == "LBFGS":  # which needs the true gradient, and so is not clipped
            optimizers[0].step(partial(closure, batch))
        else:
            clip(job, parameters)
            for optimizer in optimizers:
                optimizer.step()
        for name, each in averaged.items():
            wide = each.detach().to(torch.promote_types(each.dtype, torch.float32))
            average[name] = average[name].to(wide.dtype) * 0.75 + wide * 0.25
        if step % 2 == 0 or step == job.steps:
            scores[step] = evaluate()
        for scheduler in schedulers:
            if job.scheduler != "plateau":
                scheduler.step()
            elif step in scores:
                scheduler.step(scores[step])
    return model.state_dict(), scores


def onward(job):
    dtype, precision, _ = NUMBERS[job.numbers]
    built_in = {"constant": "constant", "cosine": {"_target_": "onward.schedules.cosine", "warmup": 1}}

    def attempt(run):
        train, val = job.rows(dtype)
        hooks = [EMA(0.75, warmup=0), GradNorms(1)] if job.hooks else []
        return fit(
            run,
            job.model(),
            Data(TensorDataset(*train), TensorDataset(*val), order=job.order),
            job.task,
            [*hooks, pause_at(job.pause)],
            lr=LR,
            duration=job.steps,
            precision=precision,
            optimizer={"_target_": getattr(torch.optim, job.optimizer), **job.arguments},
            scheduler=built_in.get(job.scheduler) or SCHEDULERS[job.scheduler],
            eval={"every": 2},
            log={"every": None},
            checkpoint={"keep_best": 0},
            **{
                name: getattr(job, name)
                for name in ("clip_norm", "clip_value", "batch_size", "micro_batch_size", "drop_last")
            },
        )

    with tempfile.TemporaryDirectory(dir=".") as folder:
        if job.pause:
            with paused():
                attempt(f"{folder}/run")
        return attempt(f"{folder}/run").model.state_dict(), curves(f"{folder}/run")["val/loss"]


def differences(job, ours, theirs):
    """Each tensor's and score's distance from the plain loop's, as a multiple of what rounding allows."""
    share = NUMBERS[job.numbers][2]
    share = max(share, 0.02) if job.optimizer == "Muon" and share > 1e-7 else share  # it works in bfloat16
    found = {}
    for name, start in job.model().state_dict().items():
        if start.numel():
            expected = dense(theirs[0][name])
            rounding = 4 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
            expected = expected.double()
            allowed = share * (expected - dense(start)).abs().max() + rounding * (1 + expected.abs().max())
            gap = (dense(ours[0][name]) - expected).abs().max()
            found[name] = (gap / (allowed + 1e-300)).nan_to_num(math.inf).item()
    for step, expected in theirs[1].items():
        found[f"val/loss at {step}"] = abs(float(ours[1][step]) - expected) / (share * expected)
    return found


def compare(job):
    """What became of the job."""
    try:
        theirs = plain_loop(job)
    except (RuntimeError, ValueError, ArithmeticError) as error:
        theirs = error
    try:
        ours = onward(job)
    except InputError as error:
        cause = re.sub(r"\S*(\d|\w\.\w)\S*", "_", str(error).split(". ")[0])
        return (
            f"refused, {'and torch fails too' if isinstance(theirs, Exception) else 'but trainable'}: {cause}"
        )
    except Exception as error:
        if not isinstance(theirs, Exception) or str(error) != str(theirs):
            raise
        return f"torch's own error in both: {str(error)[:70]}"
    if isinstance(theirs, Exception):
        return f"trained, where the plain loop fails: {str(theirs)[:70]}"
    for name, each in job.model().named_parameters():
        assert not each.requires_grad or ours[0][name].dtype == theirs[0][name].dtype, name
    assert ours[1].keys() == theirs[1].keys()
    found = differences(job, ours, theirs)
    if all(gap <= 1 for gap in found.values()):
        return "equal"
    # Some jobs magnify rounding, as when Rprop takes the sign of a gradient that is all but zero.
    dtype, precision, _ = NUMBERS[job.numbers]
    eps = torch.finfo(torch.float64 if precision == "fp64" else AUTOCAST.get(precision, dtype)).eps
    noise = 0.0
    for factor in (0.1, 0.2, 0.5, 1):
        with suppress(FloatingPointError):
            noise = max(noise, *differences(job, plain_loop(job, jitter=eps * factor), theirs).values())
    assert all(gap <= 4 * noise for gap in found.values()), found
    return "equal, within the plain loop's own sensitivity to rounding"


@pytest.mark.timeout(max(300, EXAMPLES * 3))
@pytest.mark.filterwarnings("ignore")
def test_onward_equals_a_plain_loop_or_refuses(capsys, caplog):
    outcomes = Counter()

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(JOBS)
    def check(job):
        capsys.readouterr()
        caplog.clear()
        outcomes[compare(job)] += 1

    check()
    capsys.readouterr()
    with capsys.disabled():
        if "ONWARD_EXAMPLES" in os.environ:
            print("".join(f"\n{number:6} {outcome}" for outcome, number in outcomes.most_common()))
    needless = sum(number for outcome, number in outcomes.items() if "but trainable" in outcome)
    assert needless <= 0.02 * EXAMPLES and outcomes["equal"] >= 0.7 * EXAMPLES, outcomes
