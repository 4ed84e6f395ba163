"""Named parts of a model, each with its own optimizer, rate and window of training."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from onward.engine import modules, optimizers
from onward.engine.freezing import Freezing
from onward.engine.partition import check_windows, partition, specs
from onward.engine.progress import Progress
from onward.engine.rates import Rate
from onward.errors import InputError, abridge
from onward.settings import fields, trees
from onward.settings.schema import ComponentSettings, Settings

log = logging.getLogger(__name__)


class Component:
    def __init__(
        self, name: str, named: optimizers.Named, model: nn.Module, settings: Settings, progress: Progress
    ) -> None:
        own = settings.components.get(name) or fields.fill(ComponentSettings, {})
        self.name, self.named, self._progress = name, named, progress
        self.start, self.stop = own.start_after, own.stop_after
        self.held: list[nn.Parameter] | None = None  # while frozen: those to let go again
        self.lr_used = 0.0
        self._follows_run = own.scheduler is None
        self._end = settings.duration if self._follows_run or self.stop is None else self.stop
        peak = settings.lr if own.lr is None else own.lr
        # The run's scheduler may name rates of its own, such as OneCycleLR's max_lr. So it runs at the
        # run's rate, and the component takes its share of the result.
        lr = settings.lr if self._follows_run and settings.lr else peak
        self._share = peak / lr if lr else 1.0
        chosen = specs(name, settings)
        optimizer, key = chosen["optimizer"]
        self.optimizers = optimizers.build(optimizer, named, model, lr, key)
        self._closures = [optimizers.needs_closure(each) for each in self.optimizers]
        first = self._first = (
            0 if self._follows_run or self.start is None else progress.exact_updates(self.start)
        )
        last = progress.exact_updates(self._end)
        total = None if first is None or last is None else max(1, last - first)
        self.rate = Rate(
            *chosen["scheduler"], self.optimizers, progress, lr=lr, total=total, mode=settings.eval.mode
        )
        self._recipe = trees.plain(
            [optimizer, chosen["scheduler"][0], lr, self.rate.total_steps, self._follows_run]
        )

    def stopped(self) -> bool:
        return self.stop is not None and self._progress.reached(self.stop)

    def trainable(self) -> list[nn.Parameter]:
        """Its parameters but for those that the user froze."""
        return (
            [each for each in self.named.values() if each.requires_grad] if self.held is None else self.held
        )

    def keep_window(self) -> None:
        inside = (self.start is None or self._progress.reached(self.start)) and not self.stopped()
        if inside != (self.held is None):
            changed = self.trainable()
            for parameter in changed:
                parameter.requires_grad_(inside)
            self.held = None if inside else changed

    def step(self, closure: Callable[[], float]) -> None:
        self.lr_used = 0.0
        if self.held is None:
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            scheduled = [group["lr"] for group in groups]
            for group, rate in zip(groups, self.rate.for_update(scheduled, self._end), strict=True):
                group["lr"] = rate * self._share
            self.lr_used = float(groups[0]["lr"])
            for optimizer, wants_closure in zip(self.optimizers, self._closures, strict=True):
                optimizer.step(closure) if wants_closure else optimizer.step()
            # torch's schedulers build on the last value.
            for group, rate in zip(groups, scheduled, strict=True):
                group["lr"] = rate
        if self.held is None or self._follows_run:
            self.rate.step()

    def observe(self, score: float) -> None:
        if self.held is None or self._follows_run:
            self.rate.observe(score)

    def state_dict(self) -> dict[str, Any]:
        names = {id(each): name for name, each in self.named.items()}
        states = [optimizers.state_by_name(optimizer, names) for optimizer in self.optimizers]
        return {
            "recipe": self._recipe,
            "rate": self.rate.state_dict(),
            "optimizers": states,
            "lr_used": self.lr_used,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """`saved` has every component, since parameters keep their state when they change component."""
        names, own = {id(each): name for name, each in self.named.items()}, saved.get(self.name)
        layout = [
            [names[id(each)] for each in group["params"]] for o in self.optimizers for group in o.param_groups
        ]
        unchanged = own is not None and own["recipe"] == self._recipe
        unchanged = unchanged and layout == [
            g["params"] for o in saved[self.name]["optimizers"] for g in o["groups"]
        ]
        for optimizer in self.optimizers:
            kind = optimizers.kind(optimizer)
            alike = [each for part in saved.values() for each in part["optimizers"] if each["kind"] == kind]
            if not alike:
                log.warning(f"The optimizer of {self.name} is now {kind}, which starts with no state.")
            optimizers.load_by_name(optimizer, names, alike, settings=unchanged)
        if unchanged:
            self.rate.load_state_dict(saved[self.name]["rate"])
        else:
            step = self._progress.state.step
            if self._follows_run or (own is None and self._first is not None):
                done = max(0, step - (self._first or 0))
            else:
                done = own["rate"]["done"] if own else 0
            self.rate.seek(done, own["rate"]["scores"] if own else [])
        self.lr_used = own["lr_used"] if own else 0.0


class Components:
    def __init__(self, model: nn.Module, settings: Settings, progress: Progress) -> None:
        self.all = [
            Component(name, named, model, settings, progress)
            for name, named in partition(model, settings).items()
        ]
        self.named = {name: each for component in self.all for name, each in component.named.items()}
        self.freezing = Freezing(model, self.named)
        self._live = [component for component in self.all if component.trainable()]
        if not self._live:
            raise InputError("The model has no trainable parameters. Give it some, or unfreeze them.")
        check_windows({part.name: (part.start, part.stop) for part in self._live}, progress)

    def refresh(self) -> bool:
        """Freeze and unfreeze as progress says. True if what is trainable has changed, by this or by a hook."""
        for component in self.all:
            if component.start or component.stop:
                component.keep_window()
        if changed := self.freezing.refresh():
            self._live = [component for component in self.all if component.trainable()]
        return changed

    def complaint(self, model: nn.Module) -> str | None:
        """About parameters that the model has gained or renamed since the optimizers were made."""
        now = {modules.plain(name): each for name, each in model.named_parameters()}
        if not (new := [name for name, each in now.items() if self.named.get(name) is not each]):
            return None
        return (
            f"The model gained {abridge(new, 3)} after it was built, too late for the optimizer and for a resume. "
            "Add, replace or prune layers where the model is built."
        )

    def all_stopped(self) -> bool:
        return all(component.stopped() for component in self._live) and bool(self._live)

    def step(self, closure: Callable[[], float]) -> None:
        for component in self.all:
            component.step(closure)

    def observe(self, score: float) -> None:
        for component in self.all:
            component.observe(score)

    def rates(self) -> dict[str, float]:
        return {f"lr/{component.name}": component.lr_used for component in self._live}

    def state_dict(self) -> dict[str, Any]:
        return {
            "parts": {component.name: component.state_dict() for component in self.all},
            "freezing": self.freezing.state_dict({id(each) for part in self.all for each in part.held or ()}),
        }

    def load_freezing(self, state: Mapping[str, Any]) -> None:
        self.freezing.load_state_dict(state)
        self._live = [component for component in self.all if component.trainable()]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_freezing(state["freezing"])
        for component in self.all:
            component.load(state["parts"])
