"""Tells whether an optimizer can train shards, by trying it on a small model, whole and sharded."""

import contextlib
import io
import logging
import re
import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from onward.backend import seeds
from onward.backend.tensors import map_tensors
from onward.config.options import Choice
from onward.errors import InputError
from onward.optim import optimizers
from onward.parallel.mesh import is_shard, is_split_by_rows

log = logging.getLogger(__name__)

# Of torch's own, those that are known to step shards as they step the whole.
_SOUND = {
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
}
_STEPS = 8  # past the warm-up of RAdam's kind, and Lookahead's first average
_TOLERANCE = 0.03  # some work in bfloat16


def checked(build: Callable[[], list[Optimizer]], choice: Choice, like: Any, lr: float) -> list[Optimizer]:
    """What `build` makes, unless that fails on shards or steps them otherwise than the whole. Every rank must call."""
    try:
        built = build()
    except InputError:
        raise
    except Exception:
        _compare(choice, getattr(choice.target, "__name__", choice.key), like, lr)
        raise
    if unknown := [
        each for each in built if not (optimizers.is_stock(each) and type(each).__name__ in _SOUND)
    ]:
        _compare(choice, type(unknown[0]).__name__, like, lr)
    return built


def _compare(choice: Choice, name: str, like: Any, lr: float) -> None:
    trial = partial(_change, choice.replace("no_decay"), like, lr or 1e-3)
    try:
        whole = trial(sharded=False)
    except Exception as error:
        log.warning(
            f"Whether {name} can train shards is unknown, since it fails on a trial model ({error}).",
            extra={"kept": True},
        )
        return
    try:
        sharded = trial(sharded=True)
    except Exception as error:
        raise _refusal(name, error) from error
    for ours, right in zip(sharded, whole, strict=True):
        if right.isfinite().all() and not (ours - right).norm() <= _TOLERANCE * right.norm():
            raise _refusal(name, "its steps would differ from those of one process")


def refuse_failed(name: str, error: RuntimeError) -> None:
    """If a step has failed on shards, though the trial could not tell."""
    if re.search("DTensor|sharding strategy|placement changes", str(error)):
        raise _refusal(name, error) from None


def _refusal(name: str, cause: str | Exception) -> InputError:
    if isinstance(cause, Exception):
        cause = f"it fails on them ({textwrap.shorten(str(cause) or repr(cause), 100, placeholder=' ...')})"
    return InputError(f"{name} cannot train FSDP's shards: {cause}. Use strategy=ddp, or another optimizer.")


def _change(choice: Choice, like: Any, lr: float, *, sharded: bool) -> list[torch.Tensor]:
    """How far some steps move each parameter. `like` is a shard of the real model."""
    with seeds.preserved(like.device), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        seeds.apply(0)
        rows = 3 * like.device_mesh.shape[-1]
        layers = nn.Linear(5, rows), nn.Linear(rows, 2 * rows), nn.Linear(2 * rows, rows, bias=False)
        model = nn.Sequential(*layers).to(like.device, torch.float64)
        before = [each.detach().clone() for each in model.parameters()]
        targets = [[_uneven_noise(each) for each in before] for _ in range(_STEPS)]
        for layer in layers if sharded else ():
            for name, each in list(layer.named_parameters()):
                layer.register_parameter(name, nn.Parameter(_split(each.detach(), like)))
        built = optimizers.build(choice, dict(model.named_parameters()), model, lr)
        for step, wanted in enumerate(targets):
            closure: Any = partial(_differentiate, model, [_split(e, like) if sharded else e for e in wanted])
            closure()
            for optimizer in built:
                optimizer.step(**{"closure": closure} if optimizers.takes_closure(optimizer) else {})
                if sharded and step == _STEPS // 2:
                    _as_if_resumed(optimizer)
        return [_joined(each.detach()) - old for each, old in zip(model.parameters(), before, strict=True)]


def _uneven_noise(like: torch.Tensor) -> torch.Tensor:
    """Its rows differ in size, so that what is measured on one shard does not pass for the whole."""
    sizes = torch.logspace(-1, 1, len(like)).view(-1, *[1] * (like.ndim - 1))
    return (torch.randn(like.shape) * sizes).to(like)


def _differentiate(model: nn.Module, targets: list[torch.Tensor]) -> torch.Tensor:
    loss = 0.0
    for parameter, target in zip(model.parameters(), targets, strict=True):
        parameter.grad = parameter.detach() - target
        loss += float(_joined(parameter.grad).square().sum()) / 2
    return torch.tensor(loss, dtype=torch.float64)


def _as_if_resumed(optimizer: Optimizer) -> None:
    """A checkpoint gives back as a shard what has its parameter's shape, and all else as rank 0 has it."""

    def restored(parameter: Any, value: torch.Tensor) -> torch.Tensor:
        fits = value.shape == getattr(parameter, "shape", None)
        if fits and is_shard(value) and is_split_by_rows(value):
            return value
        first = [_joined(value).cpu()]
        dist.broadcast_object_list(first, 0)
        whole = first[0].to(value.device)
        return _split(whole, parameter) if fits else whole

    for layer in optimizers.layers(optimizer):
        for parameter, state in list(getattr(layer, "state", {}).items()):
            layer.state[parameter] = map_tensors(state, partial(restored, parameter))


def _split(whole: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.clone(), like.device_mesh, like.placements, src_data_rank=None)


def _joined(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_shard(tensor) else tensor  # type: ignore[no-any-return]
