"""Prediction: a row for each sample, in the dataset's order, whatever the ranks."""

import copy
import logging
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from onward import signals
from onward.backend.device import is_out_of_memory
from onward.backend.tensors import map_tensors
from onward.data.batch import MicroBatch, add_note, collated
from onward.data.dataset import Split, is_stream
from onward.errors import InputError
from onward.loss import Sums, add_term
from onward.model.buffers import roll_back
from onward.run.predictions import Columns
from onward.train.steps.evaluate import EvalStep, OnBatch, batches_of, batching_of, count_batches

log = logging.getLogger(__name__)

PROMPTS = 32  # that a rank answers at once, at the least, unless the user says

_ADD_PREDICT = """Give the task a method that returns a value for each sample:

    def predict(self, model, batch):
        return {"output": model(batch[0])}

If the task is a function, write `task.predict = predict`, without the `self`."""


class PredictStep:
    """Owns the call of the task's `predict` or `score_samples`, or of the model in its place."""

    def __init__(
        self, eval_step: EvalStep, train: Split, *, widen: bool = False, scoring: bool = False
    ) -> None:
        """With `widen`, text is generated in larger batches than training had memory for."""
        self._scoring = scoring
        self._widen = widen
        self._eval = eval_step
        self._train = train
        self._runner = eval_step.runner
        task = self._runner.task
        own = getattr(task, "predict", None) or getattr(getattr(task, "func", None), "predict", None)
        self._predict: Callable[[nn.Module, Any], Any] = (
            task.score_samples if scoring else own or self._output
        )
        self._repeats = 1 if scoring else getattr(task, "rows_per_sample", 1)
        self._warned = False
        self._interrupted = False  # as all ranks have agreed

    def columns(self, splits: list[Split], on_batch: OnBatch) -> Generator[Columns, None, None]:
        """Every rank gets them all, a micro-batch at a time. They end early if a signal comes."""
        with self._eval.eval_mode(), self._runner.placed.strategy.gathered():
            for split in splits:
                name = split.name.partition("/")[2]
                for columns in self._of_split(split, on_batch):
                    yield {"set": [name] * len(columns["index"]), **columns} if name else columns
                if self._interrupted:
                    return

    def sums(self, split: Split, on_batch: OnBatch) -> Sums | None:
        """Of the samples' scores, in order, so that the ranks do not change them. None if a signal came."""
        sums: Sums = {}
        limit = self._eval.max_batches
        left = limit * batching_of(split, self._eval.batching).batch_size if limit else sys.maxsize
        with self._runner.placed.strategy.gathered(), closing(self._of_split(split, on_batch)) as parts:
            for columns in parts:
                for name, values in columns.items():
                    for value in values[:left]:
                        add_term(sums, name, value, 1)
                left -= len(values)
                if left <= 0:
                    break
        return None if self._interrupted else sums

    def _of_split(self, split: Split, on_batch: OnBatch) -> Generator[Columns, None, None]:
        batching = copy.copy(self._eval.batching)
        generates = getattr(self._runner.task, "generates", False)
        if generates and self._widen and not self._runner.mesh.sharded:  # which could not halve them
            batching.micro_batch_size = max(batching.micro_batch_size, PROMPTS)
            batching.batch_size = batching.micro_batch_size * batching.data_size
        if self._scoring or (generates and hasattr(split.dataset, "prompts")):
            prompts = self._runner.task.to_score(split.dataset) if self._scoring else split.dataset.prompts()
            split = replace(split, dataset=prompts, collate=prompts.collate)
        elif hasattr(split.dataset, "unpacked"):
            split = replace(split, dataset=split.dataset.unpacked())
        dataset = split.dataset
        total = count_batches(split, batching)
        if is_stream(dataset):
            if self._runner.ranks.size > 1:
                raise InputError(
                    f"{split.name} is a stream, whose order is lost when ranks share it. Predict on one rank."
                )
            batching.workers = 0  # they would interleave it
        start = 0
        with closing(batches_of(split, batching, self._runner.ranks)) as batches:
            for done, batch in enumerate(batches, 1):
                for micro in self._runner.micros(split.name, done - 1, batch, batching_of(split, batching)):
                    if (parts := self._of_all_ranks(micro)) is None:
                        return
                    for size, columns in parts:
                        indices = np.arange(start, start + size).repeat(self._repeats)
                        yield columns if self._scoring else _indexed(columns, indices, dataset)
                        start += size
                on_batch(split.name, done, total)

    def _of_all_ranks(self, own: MicroBatch) -> list[tuple[int, Columns]] | None:
        ranks = self._runner.ranks
        # Each call of a sharded model needs every rank, and generation makes any number of them.
        if self._runner.mesh.sharded:
            own = map_tensors(own, torch.Tensor.cpu)
            micros, pending = zip(*ranks.gather((own, signals.pending())), strict=True)
            parts = [(each.size, self._call(each)) for each in micros if each.real]
        else:
            before = self._runner.snapshot() if self._runner.mesh.elastic else []
            columns = self._call(own)
            roll_back(*before)
            found = ranks.gather(((own.size, columns) if own.real else None, signals.pending()))
            parts = [part for part, _ in found if part]
            pending = tuple(number for _, number in found)
        if any(pending):
            signals.request(max(pending))
            self._interrupted = True
            return None
        return parts

    def _call(self, micro: MicroBatch) -> Columns:
        device = self._runner.device
        batch = device.put(micro.data)
        device.seed(micro.seed)
        try:
            with device.autocast():
                result = self._predict(self._runner.model, batch)
        except Exception as error:
            if is_out_of_memory(error):
                add_note(
                    error, "Try a lower micro_batch_size, shorter samples, or a device with more memory."
                )
            raise
        result = {"output": result} if isinstance(result, torch.Tensor | np.ndarray) else result
        if not isinstance(result, Mapping) or not result:
            raise InputError(f"predict returned {_describe(result)}, and no dict of columns. {_ADD_PREDICT}")
        size = micro.size * self._repeats
        return {str(name): _column(str(name), values, size) for name, values in result.items()}

    def _output(self, model: nn.Module, batch: Any) -> Any:
        """What the model returns to the task, which alone knows how to feed it."""
        outputs: list[Any] = []
        with model.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
            try:
                if not self._runner.takes_turns:
                    self._runner.task(model, batch)
            except (LookupError, ValueError, TypeError) as error:
                called = bool(outputs)
                self._do_without_labels(model, batch, error, called=called)
                outputs[:] = outputs if called else outputs[-1:]  # a trial may have come first
        if len(outputs) != 1:
            raise InputError(
                f"The task calls the model itself {len(outputs)} times, so its output is not clear. {_ADD_PREDICT}"
            )
        output = getattr(outputs[0], "logits", outputs[0])
        if not isinstance(output, torch.Tensor):
            raise InputError(f"The model returns {_describe(output)}, and not one tensor. {_ADD_PREDICT}")
        return output

    def _do_without_labels(self, model: nn.Module, batch: Any, error: Exception, *, called: bool) -> None:
        alone = batch[0] if isinstance(batch, list | tuple) and len(batch) == 1 else batch
        failure = (
            f"The task fails on this data ({type(error).__name__}: {error}), perhaps for want of labels."
        )
        if not called and not isinstance(alone, torch.Tensor):
            raise InputError(f"{failure} {_ADD_PREDICT}") from error
        if not (called or self._warned) and self._prepares_inputs(model):
            raise InputError(
                f"{failure} It changes its inputs before it calls the model, so they cannot go there as they are. "
                + _ADD_PREDICT
            ) from error
        if not self._warned:
            self._warned = True
            instead = (
                "it had called the model by then" if called else "the model gets the samples as they are"
            )
            log.warning(f"{failure} So {instead}. If the task prepares them, give it a predict method.")
        if not called:
            model(alone)

    def _prepares_inputs(self, model: nn.Module) -> bool:
        """Whether, on a training sample, the model gets anything but a tensor of the batch as it is."""
        dataset = self._train.dataset
        sample = next(iter(copy.copy(dataset))) if is_stream(dataset) else dataset[0]
        batch = self._runner.device.put(collated([sample], self._train.collate))
        tensors: list[torch.Tensor] = []
        map_tensors(copy.deepcopy(batch), tensors.append)
        calls: list[tuple[Any, ...]] = []
        watch = model.register_forward_pre_hook(lambda module, inputs: calls.append(inputs))
        with watch, suppress(LookupError, ValueError, TypeError):  # these may have no labels either
            self._runner.task(model, batch)
        given = [each for inputs in calls for each in inputs[:1] if torch.is_tensor(each)]
        return any(not any(torch.equal(each, tensor) for tensor in tensors) for each in given)


def sample_scores(eval_step: EvalStep, split: Split, on_batch: OnBatch) -> Sums | None:
    """A task scores the samples as it predicts them: each once, and none packed."""
    if not getattr(eval_step.runner.task, "has_scores", False):
        return {}
    return PredictStep(eval_step, split, widen=True, scoring=True).sums(split, on_batch)


def _describe(value: Any) -> str:
    return f"the shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def _column(name: str, values: Any, size: int) -> Any:
    sized = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not sized or len(values) != size:
        found = f"{len(values)} entries" if isinstance(values, list | tuple) else _describe(values)
        raise InputError(f"The column {name} has {found} for a batch of {size} samples. {_ADD_PREDICT}")
    return map_tensors(list(values) if isinstance(values, tuple) else values, _to_array)


def _to_array(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _indexed(columns: Columns, indices: Any, dataset: Any) -> Columns:
    if "index" in columns and not np.array_equal(columns["index"], indices):
        raise InputError("The column index is a sample's place in the dataset. Give yours another name.")
    own = dataset.prediction_columns(indices.tolist()) if hasattr(dataset, "prediction_columns") else {}
    # A dataset that was drawn from a file may know its samples by their places there.
    return {"index": indices, **own, **{name: each for name, each in columns.items() if name != "index"}}
