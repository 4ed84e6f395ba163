"""Named parts of a model, each with its own optimizer, rate and window of training."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from onward.backend.tensors import plain_key
from onward.config import options, trees
from onward.config.schema import Settings
from onward.config.spans import Span
from onward.errors import InputError, abridge, suggest
from onward.metrics.progress import Progress
from onward.model import structure
from onward.model.freezing import Freezing
from onward.optim import optimizers, sharding
from onward.optim.averaging import Averaging
from onward.optim.schedule import Schedule
from onward.optim.state import kind, load_by_name, retyped, roll_back, state_by_name
from onward.parallel.mesh import is_shard

log = logging.getLogger(__name__)

# Steps an optimizer that takes a closure. The flag is `optimizers.searches`.
StepWithClosure = Callable[[Optimizer, bool], None]


class Component:
    """Owns the optimizers and the schedule of one part of the model."""

    def __init__(
        self, name: str, named: optimizers.Named, model: nn.Module, settings: Settings, progress: Progress
    ) -> None:
        own, optimizer, scheduler = options.of_component(name, settings)
        self.name = name
        self.parameters = list(named.values())
        self.start = own.start_after
        self.stop = own.stop_after
        self.lr_used = 0.0
        self.rate_factor = 1.0  # that rollbacks have left
        self.frozen = False  # by its window, in the last update or the one in the making
        self._names = {id(each): key for key, each in named.items()}
        self._progress = progress
        self._follows_run = own.scheduler is None
        self._end = settings.duration if self._follows_run or self.stop is None else self.stop
        peak = settings.lr if own.lr is None else own.lr
        # The run's scheduler may name rates of its own, such as OneCycleLR's max_lr. So it runs at the
        # run's rate, and the component takes its share of the result.
        lr = settings.lr if self._follows_run and settings.lr else peak
        self._share = peak / lr if lr else 1.0
        self._build = partial(optimizers.build, optimizer, named, model, lr)
        shards = [each for each in self.parameters if is_shard(each)]
        self.optimizers = sharding.checked(self._build, optimizer, shards[0], lr) if shards else self._build()
        self._steps = [
            (each, optimizers.takes_closure(each), optimizers.searches(each)) for each in self.optimizers
        ]
        self._own_groups = optimizers.takes_model(optimizer)
        self._first = 0 if self._follows_run or self.start is None else progress.exact_updates(self.start)
        last = progress.exact_updates(self._end)
        total = None if self._first is None or last is None else max(1, last - self._first)
        self.schedule = Schedule(
            scheduler,
            self.optimizers,
            progress,
            lr=lr,
            total=total,
            evaluation=settings.eval,
            from_start=self._follows_run or self.start is None,
        )
        self._recipe = trees.plain(
            [optimizer.spec, scheduler.spec, lr, self.schedule.total_steps, self._follows_run]
        )
        if self.schedule.counted:
            self._recipe.append(self.schedule.counted)
        self._as_built = copy.deepcopy(
            (self.schedule.state_dict(), [{**g, "params": None} for g in self._groups()])
        )

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def stopped(self) -> bool:
        return self.stop is not None and self._progress.reached(self.stop)

    def inside_window(self) -> bool:
        return (self.start is None or self._progress.reached(self.start)) and not self.stopped()

    def begin(self) -> None:
        """Lookahead and its like copy the weights as they are built. They need those that the run starts from."""
        built = [layer for each in self.optimizers for layer in optimizers.layers(each)]
        if any(getattr(layer, "state", None) and not optimizers.is_stock(layer) for layer in built):
            again = [layer for each in self._build() for layer in optimizers.layers(each)]
            for layer, fresh in zip(built, again, strict=True):
                getattr(layer, "state", {}).update(getattr(fresh, "state", {}))

    def _rates(self) -> tuple[list[float], list[float]]:
        """Each group's rate as the scheduler has it, and as the coming update is to use it."""
        self.schedule.follow_epochs()
        scheduled = [group["lr"] for group in self._groups()]
        share = self._share * self.rate_factor
        return scheduled, [rate * share for rate in self.schedule.for_update(scheduled, self._end)]

    def _shown(self, rates: list[float]) -> float:
        return float(max(rates, default=0) if self._own_groups else rates[0])

    def next_rate(self) -> float:
        return self._shown(self._rates()[1]) if self.inside_window() else 0.0

    def step(self, with_closure: StepWithClosure) -> None:
        scheduled, rates = self._rates()
        for group, rate in zip(self._groups(), rates, strict=True):
            group["lr"] = rate
        self.lr_used = self._shown(rates)
        for optimizer, closure, searches in self._steps:
            try:
                if closure:
                    with_closure(optimizer, searches)
                else:
                    optimizer.step()
            except RuntimeError as error:
                sharding.refuse_failed(kind(optimizer), error)
                optimizers.refuse_unfit(optimizer, kind(optimizer), self._names, error)
                raise
        # torch's schedulers build on the last value. An optimizer that tunes its own rate keeps its change.
        for group, base, rate in zip(self._groups(), scheduled, rates, strict=True):
            group["lr"] = base if group["lr"] is rate or not rate else base * (group["lr"] / rate)

    def advance(self) -> None:
        """Once for each update."""
        if self.frozen:
            self.lr_used = 0.0
        if not self.frozen or self._follows_run:
            self.schedule.step()

    def observe(self, metrics: Mapping[str, float]) -> None:
        if self.schedule.metric and (not self.frozen or self._follows_run):
            self.schedule.observe(metrics[self.schedule.metric])

    def state_dict(self) -> dict[str, Any]:
        return {
            "recipe": self._recipe,
            "rate": self.schedule.state_dict(),
            "optimizers": [state_by_name(optimizer, self._names) for optimizer in self.optimizers],
            "lr_used": self.lr_used,
            **({"frozen": self.frozen} if self.start or self.stop else {}),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """`saved` has every component, since parameters keep their state when they change component."""
        own = saved.get(self.name)
        unchanged = own is not None and self._is_like(own)
        if not unchanged:
            self._start_over()
        states = [each for part in saved.values() for each in part["optimizers"]]
        for optimizer in self.optimizers:
            alike = [each for each in states if each["kind"] == kind(optimizer)]
            if not alike:
                log.warning(
                    f"The optimizer of {self.name} is now {kind(optimizer)}, which starts with no state.",
                    extra={"kept": True},
                )
            load_by_name(optimizer, self._names, alike, settings=unchanged)
        self.lr_used = own["lr_used"] if own else 0.0
        if self.start or self.stop:  # for an evaluation that was pending
            self.frozen = (own or {}).get("frozen", not self.lr_used and not self.inside_window())
        if own and unchanged:
            self.schedule.load_state_dict(own["rate"])
        else:
            self.seek(own)

    def roll_back(self, saved: Mapping[str, Any]) -> None:
        """To the optimizers' state in `saved`. The schedule goes on."""
        for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
            roll_back(optimizer, self._names, [state])

    def seek(self, own: Mapping[str, Any] | None) -> None:
        """Bring a changed schedule to where the run stands. `own` is this component's saved state."""
        done = own["rate"]["done"] if own else 0
        if self._follows_run or (own is None and self._first is not None):
            done = max(0, self._progress.state.step - (self._first or 0))
        if own and self.schedule.first_epoch is None:
            self.schedule.first_epoch = own["rate"].get("first_epoch")
        metric = self._recipe[1].get("metric")
        same_metric = own and own.get("recipe", self._recipe)[1].get("metric") == metric
        self.schedule.seek(done, own["rate"]["scores"] if own and same_metric else [])

    def _is_like(self, saved: Mapping[str, Any]) -> bool:
        """Whether the state was saved under the same settings, and with the same groups."""
        groups = [[self._names[id(each)] for each in group["params"]] for group in self._groups()]
        saved_groups = [group["params"] for each in saved["optimizers"] for group in each["groups"]]
        return bool(saved["recipe"] == self._recipe and saved_groups == groups)

    def _start_over(self) -> None:
        schedule, groups = copy.deepcopy(self._as_built)
        self.schedule.load_state_dict(schedule)
        for group, built in zip(self._groups(), groups, strict=True):
            group.update(built, params=group["params"])


class Components:
    """Owns all the components, and opens and closes their windows."""

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, optimizers.Named],
        freezing: Freezing,
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._model = model
        self._freezing = freezing
        self._all = {name: Component(name, named, model, settings, progress) for name, named in parts.items()}
        self._named = {name: each for named in parts.values() for name, each in named.items()}
        self.optimizers = [each for component in self._all.values() for each in component.optimizers]
        # One of them may draw random numbers, or keep a gradient.
        self.foreign = not all(map(optimizers.is_stock, self.optimizers))
        self.averaging = Averaging(model, self.optimizers)
        if not self._trainable():
            raise InputError("The model has no trainable parameters. Give it some, or unfreeze them.")
        _check_windows({each.name: (each.start, each.stop) for each in self._trainable()}, progress)

    def _trainable(self) -> list[Component]:
        return [self._all[name] for name in self._freezing.trainable_components]

    def refresh(self) -> bool:
        """Freeze and unfreeze as progress says. True if what is trainable has changed, by this or by a hook."""
        for name, component in self._all.items():
            if component.start or component.stop:
                self._freezing.set_window(name, component.inside_window())
                component.frozen = name in self._freezing.held
        return self._freezing.refresh()

    def __iter__(self) -> Iterator[Component]:
        return iter(self._all.values())

    def all_stopped(self) -> bool:
        trainable = self._trainable()
        return bool(trainable) and all(component.stopped() for component in trainable)

    def describe_unregistered_parameters(self) -> str | None:
        """Those that the model has gained or renamed since the optimizers were made."""
        now = {plain_key(name): each for name, each in self._model.named_parameters()}
        if not (new := [name for name, each in now.items() if self._named.get(name) is not each]):
            return None
        return (
            f"The model gained {abridge(new, 3)} after it was built, too late for the optimizer and for a resume. "
            "Add, replace or prune layers where the model is built."
        )

    def lacks_a_trainable_parameter(self) -> bool:
        """A parameter that was only renamed, as by pruning, is still trained."""
        known = set(map(id, self._named.values()))
        return any(each.requires_grad and id(each) not in known for each in self._model.parameters())

    def step(self, with_closure: StepWithClosure, only: str | None = None) -> None:
        for name, component in self._all.items():
            if not component.frozen and only in (None, name):
                component.step(with_closure)

    def advance(self) -> None:
        for component in self:
            component.advance()

    def watched(self) -> dict[str, str]:
        """The metrics that plateau schedulers need of an evaluation, by the key that names each."""
        return {f"{each.schedule.key}.metric": name for each in self if (name := each.schedule.metric)}

    def observe(self, metrics: Mapping[str, float]) -> None:
        for component in self:
            component.observe(metrics)

    def rates(self) -> dict[str, float]:
        return {f"lr/{component.name}": component.lr_used for component in self._trainable()}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: component.state_dict() for name, component in self._all.items()}
        return {"parts": parts, "dtypes": structure.dtypes(self._model)}

    def roll_back(self, state: Mapping[str, Any]) -> None:
        for name, component in self._all.items():
            component.roll_back(state["parts"][name])

    def state_layout(self) -> dict[str, Any]:
        """Optimizer state is sharded like its parameter. `...` stands for any key."""
        own = {"parameters": self._named}
        return {"parts": {...: {"optimizers": {...: {**own, "layers": {...: own}}}}}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        changed = structure.changed_dtypes(self._model, state["dtypes"])
        for part in state["parts"].values():
            for states in (optimizer["parameters"] for optimizer in part["optimizers"]):
                for name in states.keys() & changed.keys():
                    states[name] = retyped(states[name], *changed[name])
        for component in self._all.values():
            component.load(state["parts"])


def partition(model: nn.Module, settings: Settings) -> dict[str, dict[str, nn.Parameter]]:
    """Each component's parameters. A tied parameter goes by its first name, and is matched by any."""
    aliases = structure.aliases(model)
    owners: dict[int, str] = {}
    for owner, component in settings.components.items():
        for pattern in component.match:
            matched = [name for name in aliases if fnmatchcase(name, pattern)]
            if not matched:
                nearly = any(fnmatchcase(name, f"{pattern}.*") for name in aliases)
                cure = f"Did you mean {pattern}.*?" if nearly else suggest(pattern, aliases)
                raise InputError(f"components.{owner}.match: {pattern} matches no parameter. {cure}")
            for name in matched:
                if (other := owners.setdefault(id(aliases[name]), owner)) != owner:
                    raise InputError(
                        f"{name} is matched by the components {other} and {owner}. Narrow one match."
                    )
    parts: dict[str, dict[str, nn.Parameter]] = {}
    for name, each in model.named_parameters():
        parts.setdefault(owners.get(id(each), "default"), {})[plain_key(name)] = each
    return parts


def _check_windows(windows: Mapping[str, tuple[Span | None, Span | None]], progress: Progress) -> None:
    """Refuse an empty window or a gap, where the limits can be compared before training."""
    limits = {span: span.of(progress.duration) for window in windows.values() for span in window if span}
    counted = {span: progress.exact_updates(span) for span in [*limits, progress.duration]}
    units = {limit.unit for limit in limits.values()}
    measures: dict[Span | None, float]
    if all(counted[span] is not None for span in limits):
        measures = {span: count for span, count in counted.items() if count is not None}
    elif len(units) == 1:
        limits[progress.duration] = progress.duration
        measures = {span: limit.amount for span, limit in limits.items() if limit.unit in units}
    else:
        return
    covered = 0.0
    end = measures.get(progress.duration, math.inf)
    ordered = sorted(
        (measures.get(start, 0), measures.get(stop, math.inf), name)
        for name, (start, stop) in windows.items()
    )
    for start, stop, name in ordered:
        if 0 < start >= stop:
            raise InputError(f"components.{name} stops before it starts. Put stop_after after start_after.")
        if start > covered < end:
            raise InputError(
                f"Nothing is trainable in a gap before components.{name}.start_after={windows[name][0]}. "
                "Start it earlier, or stop another component later."
            )
        covered = max(covered, stop)
    if not covered:
        raise InputError("Every component stops before the first update. Raise a stop_after.")
