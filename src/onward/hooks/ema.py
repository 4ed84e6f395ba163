"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from onward import Hook, Trainer
from onward.recipes.checks import number


def averaged(trainer: Trainer, norms: dict[str, nn.Module]) -> dict[str, Tensor]:
    """The parameters and the statistics of `norms` by name, with a tied one under each of its names."""
    named: list[tuple[str, Tensor]] = list(trainer.model.named_parameters(remove_duplicate=False))
    named += [(key, norm.get_buffer(key.rpartition(".")[2])) for key, norm in norms.items()]
    return {
        name.replace("_orig_mod.", ""): weight
        for name, weight in named
        if weight.is_floating_point() or weight.is_complex()
    }


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    """For the key of each running statistic, its layer."""
    saved = model.state_dict(keep_vars=True)
    return {
        key: model.get_submodule(key.rpartition(".")[0])
        for key, _ in model.named_buffers(remove_duplicate=False)
        if key in saved and key.rpartition(".")[2] in ("running_mean", "running_var")
    }


class EMA(Hook):
    """Averages the parameters and the norms' running statistics. Evaluation and exports use the average.

    After n averagings the decay is `min(decay, (1 + n) / (1 + n + warmup))`, so the start fades quickly.
    """

    self_contained = True

    def __init__(self, decay: float = 0.999, warmup: float = 9, every: int | str | None = 1) -> None:
        self.decay = number("hooks.ema.decay", decay, below=1)
        self.warmup = number("hooks.ema.warmup", warmup)
        self.every = every
        self.count = 0
        self.average: dict[str, Tensor] = {}

    def before_fit(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._step = trainer.state.step
        first_names: dict[int, str] = {}
        self._norms = {} if trainer.rank else norms_of(trainer.model)  # all ranks evaluate with the first's
        weights = averaged(trainer, self._norms)
        self._names = {name: first_names.setdefault(id(weight), name) for name, weight in weights.items()}
        self.average = {}
        for name in first_names.values():
            weight = weights[name].detach()
            # A step of a thousandth is lost in half precision.
            self.average[name] = weight.float() if weight.element_size() < 4 else weight.clone()

    def before_epoch(self, trainer: Trainer) -> None:
        self._update_average()

    def after_step(self, trainer: Trainer) -> None:
        self._update_average()

    def eval_weights(self) -> dict[str, Tensor]:
        # Another hook may evaluate in its after_step, before ours has run.
        self._update_average()
        return {name: self.average[first] for name, first in self._names.items()}

    @torch.no_grad()
    def _update_average(self) -> None:
        previous_step = self._step
        self._step = self._trainer.state.step
        if self._step == 0:  # another hook's before_fit may have set the weights after ours ran
            self.load_state_dict({"count": 0, "average": {}})
        if previous_step == self._step or not self._trainer.due(self.every):
            return
        decay = min(self.decay, (1 + self.count) / (1 + self.count + self.warmup))
        weights = averaged(self._trainer, self._norms)
        for name, average in self.average.items():
            weight = weights[name].to(average.dtype)
            if average.layout is torch.strided:
                average.lerp_(weight, 1 - decay)
            else:
                mixed = average * decay + weight * (1 - decay)
                self.average[name] = mixed.coalesce() if mixed.is_sparse else mixed
        self.count += 1

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "average": self.average}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = self._trainer.state.step
        self.count = state["count"]
        if state["average"]:  # a run that began without the statistics is scored alike to its end
            idle = (self._norms.keys() & self.average.keys()) - state["average"].keys()
            self._names = {name: first for name, first in self._names.items() if first not in idle}
            self.average = {name: each for name, each in self.average.items() if name not in idle}
        # What the state lacks starts from the model's own.
        saved = {**averaged(self._trainer, self._norms), **state["average"]}
        for name, average in self.average.items():
            if average.layout is torch.strided:
                average.copy_(saved[name])
            else:
                self.average[name] = saved[name].detach().to(average.device, average.dtype, copy=True)
