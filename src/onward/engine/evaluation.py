"""Evaluation: every sample once, whatever the ranks, and no trace left on the model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from onward import signals
from onward.engine import buffers, modules, sums
from onward.engine.api import Data, Loss, is_stream, validation_sets
from onward.engine.batches import Batch, Loading, MapBatches
from onward.engine.devices import Device, map_tensors
from onward.engine.events import Events
from onward.engine.order import Order
from onward.engine.parallel import Parallel
from onward.engine.ranks import Ranks
from onward.engine.streams import StreamBatches, is_stateful
from onward.errors import InputError

Watcher = Callable[[str, int, int | None], None]  # a set's name, batches done, batches in all


class Evaluation:
    def __init__(
        self,
        model: nn.Module,
        data: Data,
        parallel: Parallel,
        events: Events,
        loading: Loading,
        most: int | None,
        device: Device,
        ranks: Ranks,
    ) -> None:
        self.sets = validation_sets(data)
        self._model, self._parallel, self._events, self._loading = model, parallel, events, loading
        self._most, self._device, self._ranks = most, device, ranks

    @contextmanager
    def mode(self) -> Iterator[None]:
        """The model as it is evaluated: rank 0's buffers, any hook's `eval_weights`, and no gradients."""
        roots = [each for each in (self._model, self._events.holders["task"]) if isinstance(each, nn.Module)]
        modes = [modules.modes(root) for root in roots]
        self._parallel.buffers.find()
        before, live = self._parallel.buffers.snapshot(), modules.weights(self._model)
        substitutes = {modules.plain(key): value for key, value in self._events.eval_weights().items()}
        if unknown := set(substitutes) - set(live):
            raise InputError(
                f"eval_weights() has the key {min(unknown)}, which the model lacks. Use the model's keys."
            )
        originals = {key: live[key].detach().clone() for key in substitutes}
        try:
            for key, value in substitutes.items():
                modules.assign(live[key], value)
            if self._ranks.size > 1:
                self._parallel.broadcast(self._parallel.buffers.persistent())
            for root in roots:
                root.eval()
            with torch.no_grad():
                yield
        finally:
            self._parallel.abandon()
            for wanted in modes:
                modules.set_modes(wanted)
            for key, value in originals.items():
                modules.assign(live[key], value)
            buffers.roll_back(before)

    def __call__(self, watch: Watcher) -> dict[str, float] | None:
        """The metrics, or None if a signal came: the evaluation is then as if it had never begun."""
        task = self._events.stateful().get("task")
        before = copy.deepcopy(task.state_dict()) if task is not None else None
        metrics: dict[str, float] = {}
        losses = []
        with self.mode():
            for name, dataset in self.sets.items():
                if (found := self._one_set(name, dataset, watch)) is None:
                    if task is not None:
                        task.load_state_dict(before)
                    return None
                metrics.update({**sums.means(found[0], name), **found[1]})
                losses.append({"loss": found[0]["loss"]})
        return {**sums.means(sums.add({}, losses), "val"), **metrics}

    def _one_set(self, name: str, dataset: Any, watch: Watcher) -> tuple[sums.Sums, dict[str, float]] | None:
        summed: sums.Sums = {"loss": [0.0, 0.0]}
        accumulators: dict[str, Any] = {}
        waiting: list[tuple[str, Any]] = []
        length = None if is_stream(dataset) else -(-len(dataset) // self._loading.batch_size)
        total = min((each for each in (length, self._most) if each), default=None)
        try:
            with closing(self._batches(name, dataset)) as batches:
                for index, batch in enumerate(batches):
                    for micro in batch.micros:
                        self._device.seed(micro.seed)
                        result, _ = self._parallel(self._device.put(micro.data))
                        terms = sums.terms(result, micro.size) if micro.real and result is not None else []
                        feeds = self._feeds(result, accumulators)
                        own = (
                            sums.settle(self._device, terms)[0],
                            feeds if micro.real else {},
                            signals.pending(),
                        )
                        parts, all_feeds, pending = zip(*self._ranks.gather(own), strict=True)
                        if any(pending):
                            return None
                        sums.add(summed, parts)
                        waiting = self._feed(
                            [*waiting, *(item for each in all_feeds for item in each.items())], accumulators
                        )
                    watch(name, index + 1, total)
            computed = {f"{name}/{key}": each.compute() for key, each in accumulators.items()}
            # A rank may never have met an object. Those that have were all fed the same.
            found = self._ranks.gather(dict(_scalars(computed)))
            return summed, {key: value for each in found for key, value in each.items()}
        finally:
            for accumulator in accumulators.values():
                accumulator.reset()

    def _feed(self, feeds: list[tuple[str, Any]], accumulators: dict[str, Any]) -> list[tuple[str, Any]]:
        """Returns those that must wait, because this rank's task has not yet returned their object."""
        for key, arguments in feeds:
            if key in accumulators:
                accumulators[key].update(*map_tensors(arguments, lambda t: t.to(self._device.torch)))
        return [feed for feed in feeds if feed[0] not in accumulators]

    def _feeds(self, result: Any, accumulators: dict[str, Any]) -> dict[str, Any]:
        """The arguments for each torchmetrics object.

        Every rank feeds its object all ranks' arguments. The objects' own synchronisation hangs when a
        rank has had no sample.
        """
        feeds = {}
        for key, value in result.metrics.items() if isinstance(result, Loss) else ():
            if sums.is_accumulator(value):
                if key not in accumulators:
                    accumulators[key] = (
                        value[0].to(self._device.torch) if hasattr(value[0], "to") else value[0]
                    )
                    value[0].reset()
                    for part in value[0].modules() if isinstance(value[0], nn.Module) else ():
                        part.distributed_available_fn = bool  # type: ignore[assignment]
                feeds[key] = value[1:] if self._ranks.size == 1 else map_tensors(value[1:], torch.Tensor.cpu)
        return feeds

    def _batches(self, name: str, dataset: Any) -> Any:
        loading, offset = replace(self._loading, name=name, drop_last=False), 0
        source: MapBatches | StreamBatches
        if is_stream(dataset):
            source = StreamBatches(dataset, loading, self._ranks)
        else:
            source = MapBatches(dataset, loading, Order(len(dataset), loading.seed, shuffle=False))
        start = copy.deepcopy(dataset.state_dict()) if is_stream(dataset) and is_stateful(dataset) else None
        with closing(source):
            try:
                for done in count(1):
                    batch: Batch = source.next(0, offset)
                    yield batch
                    offset += batch.stride
                    if batch.last or done == self._most:
                        return
            finally:
                if start is not None:  # or the next evaluation would start where this one stopped
                    dataset.load_state_dict(start)


def _scalars(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            value = value.item() if value.numel() == 1 else value.tolist()
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from _scalars({f"{name}/{key}": item for key, item in items})
        else:
            yield name, float(value)
