"""A task that yields `(component, loss)` several times, for several optimizer steps on one batch."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from onward.backend import seeds
from onward.config.schema import Settings
from onward.errors import InputError
from onward.loss import Sums, TaskOutput, Term


def takes_turns(task: object) -> bool:
    call = task.forward if isinstance(task, nn.Module) else type(task).__call__
    return inspect.isgeneratorfunction(task) or inspect.isgeneratorfunction(call)


class Turns:
    """Owns the task's call on one micro-batch, between two of its yields."""

    def __init__(self, data: Any, seed: int = 0) -> None:
        self._data = data
        self._seed = seed
        self._taken = 0
        self._call: Iterator[Any] | None = None
        self.component: str | None = None  # that it yielded last. None once it has returned

    def next_seed(self) -> int:
        return seeds.derive("turn", self._taken, position=self._seed) if self._taken else self._seed

    def advance(self, task: Any, model: nn.Module) -> Any:
        self._taken += 1
        self._call = self._call or task(model, self._data)
        yielded = next(self._call, ...)
        if yielded is ... and self._taken > 1:
            self.component = None
            return None
        if not (isinstance(yielded, tuple) and len(yielded) == 2 and isinstance(yielded[0], str)):
            raise InputError(
                'A task that yields must yield a component\'s name and its loss: `yield "generator", loss`.'
            )
        self.component, output = yielded
        return output


class _NextTurn(nn.Module):
    """Stands in for the task, so that each turn is a forward pass of its own under autocast and DDP."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task

    def forward(self, model: nn.Module, batch: Any) -> TaskOutput:
        turns = batch if isinstance(batch, Turns) else Turns(batch)
        return turns.advance(self.task, model)  # type: ignore[no-any-return]


def for_strategy(task: Any, settings: Settings, *, sharded: bool) -> Any:
    """What the strategy is to call."""
    if not takes_turns(task):
        return task
    if sharded:
        raise InputError("A task that yields cannot be sharded. Use strategy=ddp.")
    if settings.compile:
        raise InputError(
            "A task that yields cannot be compiled whole. Set compile=false, and compile each network."
        )
    return _NextTurn(task)


def renamed(terms: list[Term], component: str) -> list[Term]:
    return [term._replace(name=f"{component}_loss") if term.name == "loss" else term for term in terms]


def total_loss(sums: Sums, components: list[str]) -> list[float]:
    """The sum of the components' mean losses, as a total over the first one's count."""
    pairs = [sums[name] for name in dict.fromkeys(f"{each}_loss" for each in components) if name in sums]
    counted = [(total, count) for total, count in pairs if count]
    weight = counted[0][1] if counted else 0.0
    return [weight * sum(total / count for total, count in counted), weight]
