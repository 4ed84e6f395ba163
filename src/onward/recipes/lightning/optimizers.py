"""The optimizer that `configure_optimizers` makes, and its schedulers, which are stepped as Lightning would."""

import copy
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch.optim import Optimizer

from onward import InputError
from onward.metrics.metric_objects import is_plain, is_same
from onward.recipes.lightning.stand_in import StandIn


def configure_optimizers(model: Any, lr: float) -> Optimizer:
    """The `_target_` of `optimizer=lightning`. The module chooses its own rate."""
    if not isinstance(getattr(model, "_trainer", None), StandIn):
        raise InputError("optimizer=lightning is for a LightningModule. Use experiment=lightning.")
    package = next(each for each in type(model).__mro__ if each.__name__ == "DataHooks").__module__
    forms = import_module(package.replace(".hooks", ".optimizer"))
    try:
        given = model.configure_optimizers()
    except InputError:
        raise
    except (TypeError, ValueError) as error:  # or it would pass for a mistake in the config
        raise RuntimeError(f"configure_optimizers raised {error!r}") from error
    try:
        found, schedulers, monitor = forms._configure_optimizers(given or [])
        configs = forms._configure_schedulers_automatic_opt(schedulers, monitor)
        forms._validate_optimizers_attached(found, configs)
        forms._validate_scheduler_api(configs, model)
    except forms.MisconfigurationException as error:
        raise InputError(str(error)) from None
    if len(found) != 1:
        raise InputError(
            f"configure_optimizers gives {len(found)} optimizers, and automatic optimization takes one. "
            "For several, give each a part under components, and write a task that yields each loss."
        )
    model.trainer.configured = Schedulers(model, found, configs)
    optimizer: Optimizer = found[0]
    return optimizer


class Schedulers:
    """Owns the schedulers' state, and a record of their steps, by which changed ones catch up on a resume."""

    def __init__(self, module: Any, optimizers: list[Optimizer], configs: list[Any]) -> None:
        self._module = module
        self.configs = configs
        self.optimizers = optimizers
        self._steps = [0] * len(self.configs)
        self._scores: list[list[float]] = [[] for _ in self.configs]
        self.built = copy.deepcopy({"groups": self._settings(), "schedulers": self._states()})
        self.watch_steps = any(each.reduce_on_plateau and each.interval == "step" for each in self.configs)

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _settings(self) -> list[dict[str, Any]]:
        groups = [{key: value for key, value in each.items() if key != "params"} for each in self.groups()]
        return [{key: value for key, value in each.items() if is_plain(value)} for each in groups]

    def _states(self) -> list[Any]:
        return [each.scheduler.state_dict() for each in self.configs]

    def step(self, interval: str, index: int, *, plateaus: bool) -> None:
        """After the batch or epoch of that `index`."""
        known = self._module.trainer.callback_metrics
        for number, each in enumerate(self.configs):
            is_due = (index + 1) % each.frequency == 0
            if not is_due or (each.interval, each.reduce_on_plateau) != (interval, plateaus):
                continue
            if not plateaus:
                self._module.lr_scheduler_step(each.scheduler, None)
                self._steps[number] += 1
            elif each.monitor in known:
                self._module.lr_scheduler_step(each.scheduler, known[each.monitor])
                self._scores[number].append(float(known[each.monitor]))
            elif each.strict:
                raise InputError(
                    f"The scheduler monitors {each.monitor}, but so far the module has logged {sorted(known)}. "
                    "Correct the name, or let the scheduler's frequency match eval.every."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"built": self.built, "states": self._states(), "steps": self._steps, "scores": self._scores}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The optimizer's groups are the checkpoint's by now. A changed schedule holds as if from the start."""
        for number in range(min(len(self.configs), len(state["steps"]))):
            self._steps[number] = state["steps"][number]
            self._scores[number] = list(state["scores"][number])
        if is_same(state["built"], self.built):
            for each, saved in zip(self.configs, state["states"], strict=True):
                each.scheduler.load_state_dict(saved)
            return
        for group, now, before in zip(
            self.groups(), self.built["groups"], state["built"]["groups"], strict=False
        ):
            group.update(
                {key: now[key] for key in now if key == "lr" or not is_same(now[key], before.get(key))}
            )
        for each, steps, scores in zip(self.configs, self._steps, self._scores, strict=True):
            for score in scores if each.reduce_on_plateau else [None] * steps:
                self._module.lr_scheduler_step(each.scheduler, score)
