"""Evaluation: every sample once, whatever the ranks, and no trace left on the model."""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from onward import signals
from onward.backend import seeds
from onward.backend.stateful import is_stateful
from onward.data.batch import Batch, Batching, MicroBatch
from onward.data.dataset import Split, is_stream
from onward.data.loader import open_loader
from onward.data.stream import check_end
from onward.errors import InputError
from onward.loss import Sums, TaskOutput, Term, add_sums, means, sum_terms, terms_of
from onward.metrics.metric_objects import MetricObjects
from onward.model import structure
from onward.model.buffers import roll_back
from onward.optim.averaging import Averaging
from onward.parallel.mesh import assign
from onward.parallel.ranks import Ranks
from onward.train.steps.memory import MicroBatchSizes
from onward.train.steps.task_runner import TaskRunner, Turns, total_loss

OnBatch = Callable[[str, int, int | None], None]  # a set's name, batches done, batches in all


@dataclass(kw_only=True)
class EvalStep:
    """Owns the validation sets. It keeps nothing from one evaluation to the next."""

    runner: TaskRunner
    splits: list[Split]
    max_batches: int | None
    batching: Batching
    sizes: MicroBatchSizes
    eval_weights: Callable[[], dict[str, Any]]
    averaging: Averaging
    sample_scores: Callable[["EvalStep", Split, OnBatch], Sums | None]  # a second pass, if the task has one

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """The model as it is evaluated: rank 0's buffers, any hook's `eval_weights`, and no gradients."""
        substitutes = self.eval_weights()  # first, since an average may take in the weights as they train
        with self.averaging.evaluating(), self._eval_mode(substitutes):
            yield

    @contextmanager
    def _eval_mode(self, substitutes: dict[str, Any]) -> Iterator[None]:
        runner = self.runner
        modes = runner.modes()
        runner.model_buffers.find()
        before = runner.model_buffers.snapshot()
        live = structure.weights(runner.model)
        if unknown := set(substitutes) - set(live):
            raise InputError(
                f"eval_weights() has the key {min(unknown)}, which the model lacks. Use the model's keys."
            )
        originals = {key: live[key].detach().clone() for key in substitutes}
        try:
            for key, value in substitutes.items():
                assign(live[key], value)
            runner.placed.broadcast(runner.model_buffers.persistent())
            for root in runner.roots():
                root.eval()
            with torch.no_grad():
                yield
        finally:
            runner.placed.strategy.abandon()
            structure.set_modes(modes)
            for key, value in originals.items():
                assign(live[key], value)
            roll_back(before)

    def evaluate(self, on_batch: OnBatch) -> dict[str, float] | None:
        """The metrics, or None if a signal came. After that or an exception, it is as if it had never begun."""
        return self.sizes.evaluate(lambda: self._try(on_batch))

    def _try(self, on_batch: OnBatch) -> dict[str, float] | None:
        task = self.runner.task
        task_state = copy.deepcopy(task.state_dict()) if is_stateful(task) else None
        metrics = None
        try:
            metrics = self._over_all_splits(on_batch)
            metrics = metrics and self._tell_task("after_scoring", metrics)
        finally:
            if metrics is None and is_stateful(task):
                task.load_state_dict(task_state)
        return metrics

    def _tell_task(self, event: str, argument: Any) -> Any:
        """In eval mode, but with the weights as they train, and what it changes in the model stays."""
        if (method := getattr(self.runner.task, event, None)) is None:
            return argument
        modes = self.runner.modes()
        self.runner.device.seed(seeds.derive(self.batching.seed, event))
        try:
            self.runner.model.eval()
            with torch.no_grad():
                return method(argument)
        finally:
            structure.set_modes(modes)

    def _over_all_splits(self, on_batch: OnBatch) -> dict[str, float] | None:
        metrics: dict[str, float] = {}
        overall: Sums = {}
        self._tell_task("before_scoring", [split.name for split in self.splits])
        with self.eval_mode():
            for split in self.splits:
                with closing(MetricObjects(self.runner.device.torch, self.runner.ranks)) as objects:
                    if (sums := self._sum_over(split, objects, on_batch)) is None:
                        return None
                    metrics.update({**means(sums, split.name), **objects.compute(split.name)})
                if (scores := self.sample_scores(self, split, on_batch)) is None:
                    return None
                if taken := scores.keys() & sums.keys():
                    raise InputError(
                        f"The task logs {min(taken)} itself. Rename that function of task.scores."
                    )
                metrics.update(means(scores, split.name))
                add_sums(overall, [{"loss": sums["loss"]}, scores])
        return {**means(overall, self.splits[0].name.partition("/")[0]), **metrics}

    def _sum_over(self, split: Split, objects: MetricObjects, on_batch: OnBatch) -> Sums | None:
        sums: Sums = {"loss": [0.0, 0.0]}
        components: dict[str, None] = {}  # that the task has yielded, in order
        batching = batching_of(split, self.batching)
        total = min(filter(None, (count_batches(split, self.batching), self.max_batches)), default=None)
        with closing(batches_of(split, self.batching, self.runner.ranks)) as batches:
            for done, batch in enumerate(islice(batches, self.max_batches), 1):
                for micro, component, output in self.outputs(
                    self.runner.micros(split.name, done - 1, batch, batching)
                ):
                    terms = terms_of(output, micro.size) if micro.real and output is not None else []
                    if component is not None:
                        components[component] = None
                        terms = _renamed(terms, component)
                    arguments = objects.arguments(output)
                    own = (
                        sum_terms(self.runner.device, terms)[0],
                        arguments if micro.real else [],
                        signals.pending(),
                    )
                    parts, all_arguments, pending = zip(*self.runner.ranks.gather(own), strict=True)
                    if any(pending):
                        return None
                    add_sums(sums, parts)
                    objects.update(all_arguments)
                on_batch(split.name, done, total)
                if total is None and not batch.last:
                    check_end(split, done)
        if components:
            sums["loss"] = total_loss(sums, list(components))
        return sums

    def outputs(self, micros: Iterator[MicroBatch]) -> Iterator[tuple[MicroBatch, str | None, TaskOutput]]:
        """For each micro-batch what the task returns, or each component and loss that it yields."""
        for micro in micros:
            if not self.runner.takes_turns:
                before = self.runner.snapshot() if self.runner.mesh.elastic else []
                yield micro, None, self.runner.call(micro)[0]
                roll_back(*before)
                continue
            turns = Turns(self.runner.put(micro), micro.seed)
            while True:
                output, _ = self.runner.call(micro, turns)
                if turns.component is None:
                    break
                yield micro, turns.component, output


def _renamed(terms: list[Term], component: str) -> list[Term]:
    return [term._replace(name=f"{component}_loss") if term.name == "loss" else term for term in terms]


def look_for_repeats(splits: list[Split], batching: Batching, ranks: Ranks) -> None:
    """Read the start of each held-out stream, which would otherwise be refused only once it is scored."""
    workers = max(1, batching.workers)
    enough = workers * math.ceil(8 * batching.data_size / batching.batch_size)
    for split in splits if workers * batching.data_size > 1 else ():
        if is_stream(split.dataset):
            with closing(batches_of(copy.copy(split), batching, ranks)) as batches:
                deque(islice(batches, enough), maxlen=0)


def batching_of(split: Split, batching: Batching) -> Batching:
    if split.micro_batch_size is not None:
        batching = copy.copy(batching)
        batching.micro_batch_size = split.micro_batch_size
        batching.batch_size = split.micro_batch_size * batching.data_size
    return batching


def count_batches(split: Split, batching: Batching) -> int | None:
    size = batching_of(split, batching).batch_size
    return None if is_stream(split.dataset) else math.ceil(len(split.dataset) / size)


def batches_of(split: Split, batching: Batching, ranks: Ranks) -> Generator[Batch, None, None]:
    loader = open_loader(split, batching_of(split, batching), ranks, shuffle=False)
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
