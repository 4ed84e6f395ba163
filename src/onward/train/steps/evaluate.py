"""Evaluation: every sample once, whatever the ranks, and no trace left on the model."""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch import nn

from onward import signals
from onward.backend.device import Device
from onward.backend.stateful import is_stateful
from onward.data.batch import Batch, MicroBatch
from onward.data.batching import Batching
from onward.data.collectives import checked_exchanges
from onward.data.dataset import Split, is_stream
from onward.data.loader import open_loader
from onward.data.stream import check_end
from onward.errors import InputError
from onward.loss import Sums, TaskOutput, add_sums, means, sum_terms, terms_of
from onward.metrics.whole_set import WholeSetMetrics
from onward.model import structure
from onward.model.buffers import Buffers, roll_back
from onward.optim.averaging import Averaging
from onward.parallel.mesh import assign
from onward.parallel.placed import PlacedModel
from onward.parallel.ranks import Ranks
from onward.parallel.strategy import Task
from onward.train.steps import turns

OnBatch = Callable[[str, int, int | None], None]  # a set's name, batches done, batches in all


@dataclass(kw_only=True)
class EvalStep:
    """Owns the validation sets. It keeps nothing from one evaluation to the next."""

    splits: list[Split]
    batching: Batching
    max_batches: int | None
    model: nn.Module
    task: Task
    buffers: Buffers
    placed: PlacedModel
    eval_weights: Callable[[], dict[str, Any]]
    averaging: Averaging
    device: Device
    ranks: Ranks
    fitted: Callable[[Callable[[], Any]], Any]  # calls it again with smaller micro-batches, where it may

    def _roots(self) -> list[nn.Module]:
        return [each for each in (self.model, self.task) if isinstance(each, nn.Module)]

    def modes(self) -> dict[nn.Module, bool]:
        """Whether each module of the model and the task is in training mode."""
        return {module: mode for root in self._roots() for module, mode in structure.modes(root).items()}

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """The model as it is evaluated: rank 0's buffers, any hook's `eval_weights`, and no gradients."""
        substitutes = (
            self.eval_weights()
        )  # first, since a hook's average may take in the weights as they train
        with self.averaging.evaluating(), self._eval_mode(substitutes):
            yield

    @contextmanager
    def _eval_mode(self, substitutes: dict[str, Any]) -> Iterator[None]:
        roots = self._roots()
        modes = [structure.modes(root) for root in roots]
        self.buffers.find()
        before = self.buffers.snapshot()
        live = structure.weights(self.model)
        if unknown := set(substitutes) - set(live):
            raise InputError(
                f"eval_weights() has the key {min(unknown)}, which the model lacks. Use the model's keys."
            )
        originals = {key: live[key].detach().clone() for key in substitutes}
        try:
            for key, value in substitutes.items():
                assign(live[key], value)
            self.placed.broadcast(self.buffers.persistent())
            for root in roots:
                root.eval()
            with torch.no_grad():
                yield
        finally:
            self.placed.strategy.abandon()
            for wanted in modes:
                structure.set_modes(wanted)
            for key, value in originals.items():
                assign(live[key], value)
            roll_back(before)

    def evaluate(self, on_batch: OnBatch) -> dict[str, float] | None:
        """The metrics, or None if a signal came. After that or an exception, it is as if it had never begun."""
        metrics: dict[str, float] | None = self.fitted(lambda: self._try(on_batch))
        return metrics

    def _try(self, on_batch: OnBatch) -> dict[str, float] | None:
        task_state = copy.deepcopy(self.task.state_dict()) if is_stateful(self.task) else None
        metrics = None
        try:
            metrics = self._over_all_splits(on_batch)
        finally:
            if metrics is None and is_stateful(self.task):
                self.task.load_state_dict(task_state)
        return metrics

    def _over_all_splits(self, on_batch: OnBatch) -> dict[str, float] | None:
        metrics: dict[str, float] = {}
        loss: Sums = {}
        with self.eval_mode():
            for split in self.splits:
                with closing(WholeSetMetrics(self.device.torch, self.ranks)) as whole_set:
                    if (sums := self._sum_over(split, whole_set, on_batch)) is None:
                        return None
                    metrics.update({**means(sums, split.name), **whole_set.compute(split.name)})
                add_sums(loss, [{"loss": sums["loss"]}])
        return {**means(loss, self.splits[0].name.partition("/")[0]), **metrics}

    def _sum_over(self, split: Split, whole_set: WholeSetMetrics, on_batch: OnBatch) -> Sums | None:
        sums: Sums = {"loss": [0.0, 0.0]}
        components: dict[str, None] = {}  # that the task has yielded, in order
        length = (
            None if is_stream(split.dataset) else math.ceil(len(split.dataset) / self.batching.batch_size)
        )
        total = min((each for each in (length, self.max_batches) if each), default=None)
        with closing(batches_of(split, self.batching, self.ranks)) as batches:
            for done, batch in zip(count(1), islice(batches, self.max_batches)):
                for micro, component, output in self._outputs(batch):
                    terms = terms_of(output, micro.size) if micro.real and output is not None else []
                    if component is not None:
                        components[component] = None
                        terms = turns.renamed(terms, component)
                    arguments = whole_set.arguments(output)
                    own = sum_terms(self.device, terms)[0], arguments if micro.real else {}, signals.pending()
                    parts, all_arguments, pending = zip(*self.ranks.gather(own), strict=True)
                    if any(pending):
                        return None
                    add_sums(sums, parts)
                    whole_set.update(all_arguments)
                on_batch(split.name, done, total)
                if total is None and not batch.last:
                    check_end(split, done)
        if components:
            sums["loss"] = turns.total_loss(sums, list(components))
        return sums

    def _outputs(self, batch: Batch) -> Iterator[tuple[MicroBatch, str | None, TaskOutput]]:
        """For each micro-batch what the task returns, or each component and loss that it yields."""
        for micro in batch.micros:
            data = self.device.put(micro.data)
            if not turns.takes_turns(self.task):
                self.device.seed(micro.seed)
                with checked_exchanges(micro, self.ranks):
                    output, _ = self.placed(data)
                yield micro, None, output
                continue
            call = turns.Turns(data, micro.seed)
            while True:
                self.device.seed(call.next_seed())
                with checked_exchanges(micro, self.ranks):
                    output, _ = self.placed(call)
                if call.component is None:
                    break
                yield micro, call.component, output


def look_for_repeats(splits: list[Split], batching: Batching, ranks: Ranks) -> None:
    """Read the start of each held-out stream, which would otherwise be refused only once it is scored."""
    workers = max(1, batching.workers)
    enough = workers * math.ceil(8 * batching.data_size / batching.batch_size)
    for split in splits if workers * batching.data_size > 1 else ():
        if is_stream(split.dataset):
            with closing(batches_of(copy.copy(split), batching, ranks)) as batches:
                deque(islice(batches, enough), maxlen=0)


def batches_of(split: Split, batching: Batching, ranks: Ranks) -> Generator[Batch, None, None]:
    loader = open_loader(split, batching, ranks, shuffle=False)
    offset = 0
    try:
        while True:
            batch = loader.next(0, offset)
            yield batch
            offset += batch.stride
            if batch.last:
                return
    finally:
        loader.rewind()  # or a stream's next evaluation would start where this one stopped
