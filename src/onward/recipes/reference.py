"""The model as training found it, by which DPO and GRPO measure how far it has moved."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from onward import Trainer
from onward.recipes.next_token import in_eval_mode


class Reference:
    """Owns the starting values of the weights that train, sharded as those are, and lends them to the model.

    So nothing frozen is held twice. A new LoRA adapter starts at zero, which makes this the model without it.
    A task passes on `before_fit`, `state_dict` and `load_state_dict`, and says `replicated = True`.
    """

    def __init__(self) -> None:
        self._weights: dict[str, nn.Parameter] = {}
        self._start: dict[str, Tensor] = {}

    def before_fit(self, trainer: Trainer) -> None:
        self._weights = dict(trainer.model.named_parameters())
        self._start = {}
        if trainer.state.step:  # the checkpoint is read into shards like these
            self._copy_new()

    def _copy_new(self) -> None:
        """As late as can be, since a hook may still set a weight up, or unfreeze one."""
        for name, weight in self._weights.items():
            if weight.requires_grad and name not in self._start:
                self._start[name] = weight.detach().clone()

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._start}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start = {}
        for name, saved in state.get("reference", {}).items():
            weight: Any = self._weights[name]
            if _is_shard(weight) and not _is_shard(saved):
                from torch.distributed.tensor import distribute_tensor

                saved = distribute_tensor(saved, weight.device_mesh, weight.placements, src_data_rank=None)
            self._start[name] = saved.to(weight.device, weight.dtype)

    def __call__(self, model: nn.Module, function: Callable[[], Tensor]) -> Tensor:
        """What `function` gives at the starting weights, in eval mode and without gradients.

        Every rank must call, and before the pass that is to be differentiated.
        """
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(model, function)

    def _run(self, model: nn.Module, function: Callable[[], Tensor]) -> Tensor:
        self._weights = self._weights or dict(model.named_parameters())  # outside a trainer
        self._copy_new()
        with in_eval_mode(model), ExitStack() as undo:
            torch.clear_autocast_cache()
            for name, weight in model.named_parameters():
                start: Any = self._start.get(name)
                if start is not None and _is_shard(weight):  # FSDP gathers from the shard's own memory
                    _exchange(weight, start)
                    undo.callback(_exchange, weight, start)
                elif start is not None:
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = (start.full_tensor() if _is_shard(start) else start).to(weight.dtype)
            return function()


def _is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _exchange(one: Any, other: Any) -> None:
    held = one.to_local().clone()
    one.to_local().copy_(other.to_local())
    other.to_local().copy_(held)
