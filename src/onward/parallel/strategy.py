"""The `Strategy` protocol, its simplest implementation, and how the settings choose one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn

from onward.backend.device import Device
from onward.config import targets
from onward.config.options import Choice, of_strategy
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.loss import Loss, TaskOutput
from onward.parallel.exchange import Carrier
from onward.parallel.mesh import Mesh
from onward.parallel.ranks import Ranks

Task = Callable[[Any, Any], TaskOutput]
# Returns a micro-batch. Given the batch itself, torch's wrappers would rebuild its containers.
Fetch = Callable[[], Any]


class TaskModule(nn.Module):
    """Model and task as one module for a strategy to wrap, so that the task may call any part of the plain model."""

    def __init__(self, model: nn.Module, task: Task, *, compiled: bool) -> None:
        super().__init__()
        self.model = model

        def call(batch: Any) -> TaskOutput:
            return task(model, batch)

        # With dynamic shapes, the kernel would depend on which shapes this attempt happened to see first.
        self._call = torch.compile(call, dynamic=False) if compiled else call

    def forward(self, fetch: Fetch | None) -> torch.Tensor | None:
        """The loss alone. All that the task returned waits for `take_output`."""
        output = self._call(fetch()) if fetch else None
        loss = output.total if isinstance(output, Loss) else output
        if output is not None and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            given = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise InputError(
                f"The task's loss is {given}. Return a scalar tensor, onward.Loss(total, count) or None."
            )
        vars(self)["_output"] = output
        return loss

    def take_output(self) -> TaskOutput:
        output: TaskOutput = vars(self).pop("_output")
        return output


class Strategy(Protocol):
    """How the ranks share a model and combine its gradients. A subclass need only write `exchange`.

    Every rank calls every method, in the order below. An update calls `forward` and `backward` for each of this
    rank's micro-batches, of which all ranks have equally many, and then `exchange`.
    """

    module: TaskModule
    mesh: Mesh
    device: Device
    settings: Settings
    shards: int = 1  # the consecutive ranks that one copy of the model is split over, by rows
    averages: bool = False  # the ranks' gradients are combined to their mean, and not to their sum
    rounds_weights: bool = False  # some are gathered in half precision
    gradients_may_overlap: bool = True  # in memory, after the last backward pass
    carrier: Carrier | None = None  # it takes the update's sums along with the gradients
    elastic: bool = False  # a rank's micro-batches are neighbours, and what follows the rank count is refused
    threads: int | None = None  # of each rank, whatever the machine has

    def check(self, settings: Settings, ranks: int) -> None:
        """Raise `InputError` for a job that it cannot train. Also called at launch, before any rank exists."""
        return

    def for_ranks(self, ranks: Ranks, settings: Settings) -> "Strategy":
        """The strategy for this attempt, with its `shards` set. `fsdp` returns `single` for one rank."""
        return self

    def setup(self, module: TaskModule, mesh: Mesh, device: Device, settings: Settings) -> None:
        """At the start of each attempt, before the model, which is `module.model`, is on its device."""
        self.module = module
        self.mesh = mesh
        self.device = device
        self.settings = settings

    def distribute(self, unit: nn.Module) -> None:
        """For each block and last for `module`, once it is on the device with the same weights on all ranks."""
        return

    def rewrap(self, *, gradients_kept: bool) -> None:
        """Before the first update, and when what is trainable has changed.

        `gradients_kept`: a hook or an optimizer may hold a gradient past the next backward pass.
        """
        return

    def begin(self, micro_batches: int) -> None:
        """Before the passes over a batch, which has that many micro-batches over all ranks."""
        return

    def forward(self, fetch: Fetch, *, last: bool) -> torch.Tensor | None:
        """The loss of a micro-batch, or None if the task skips it. Evaluation calls this without gradients."""
        loss: torch.Tensor | None = self.module(fetch)
        return loss

    def backward(self, loss: torch.Tensor | None, *, last: bool) -> None:
        """Add the gradients of `loss`, which is already weighted. It is None where this rank has none."""
        if loss is not None:
            loss.backward()

    @abstractmethod
    def exchange(self, parameters: Sequence[nn.Parameter]) -> Sequence[int]:
        """Leave in each `grad` the sum of the ranks' gradients, or their mean if the strategy `averages`.

        Returns the indices of the parameters that this rank did not use. One that no rank used is not stepped.
        """

    def abandon(self) -> None:
        """After an evaluation, or a forward pass that has raised: no backward pass follows."""
        return

    def gathered(self) -> AbstractContextManager[Any]:
        """Inside, the plain model can be called without gradients."""
        return nullcontext()


class Single(Strategy):
    """One rank, with nothing to exchange."""

    def check(self, settings: Settings, ranks: int) -> None:
        if ranks > 1:
            raise InputError(f"strategy=single cannot train on {ranks} ranks. Use strategy=ddp, or one rank.")

    def exchange(self, parameters: Sequence[nn.Parameter]) -> Sequence[int]:
        return ()


def make(setting: Any) -> Strategy:
    """The strategy that the setting names or holds."""
    choice = Choice(of_strategy(setting), "strategy")
    targets.check_arguments(choice.target, choice.given, "strategy")
    try:
        strategy: Strategy = choice.target(**choice.arguments())
    except (ValueError, TypeError) as error:
        raise InputError(f"strategy cannot be built: {error}. Correct its class or its arguments.") from None
    if missing := [name for name in vars(Strategy) if not (name.startswith("_") or hasattr(strategy, name))]:
        raise InputError(f"The strategy lacks {abridge(missing, 3)}. Subclass onward.Strategy.")
    return strategy


def build(settings: Settings, ranks: int) -> Strategy:
    """The settings' strategy, checked for that many ranks."""
    strategy = make(settings.strategy)
    strategy.check(settings, ranks)
    return strategy


def choose(settings: Settings, ranks: Ranks) -> Strategy:
    """The strategy of this attempt."""
    return build(settings, ranks.size).for_ranks(ranks, settings)
