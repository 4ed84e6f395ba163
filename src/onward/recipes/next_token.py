"""`task=next_token`: the loss of a language model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import Hook, InputError, Loss, Trainer
from onward.errors import RunError
from onward.host_copies import on_host, remember
from onward.recipes import attention, probes, prompts, transformers_patches
from onward.recipes.checks import Amount, Count, Whole, checked, pair
from onward.recipes.chunked_loss import ChunkedHead, Logits, find_head, log_probs, standing_hook
from onward.recipes.generation import show
from onward.recipes.rewards import Rewards
from onward.recipes.tokenizers import from_info
from onward.recipes.windows import PADDING

log = logging.getLogger(__name__)


class NextToken(Hook):
    """Cross-entropy summed over the targets that are not -100. At the end it shows a sample.

    What a model of transformers adds to that in its own loss is trained on too, and logged as `aux_loss`.

    A batch is `(inputs, targets)`. If `info["packed"]` is true, it is `(inputs, targets, positions)`, where each
    document's positions count from 0, and no document sees another.
    """

    self_contained = True
    perplexity = True
    generates = True  # so `predict` is given a dataset's `prompts()`

    @checked("task")
    def __init__(
        self,
        sample_tokens: Whole = 300,
        chunk: Whole | None = None,
        predict_tokens: Count | None = None,
        scores: Any = (),
        samples: Count = 1,
        temperature: Amount | None = None,
    ) -> None:
        if samples > 1 and temperature == 0:
            raise InputError(
                f"With task.temperature=0 all {samples} samples are the same. Give more, such as 1."
            )
        self._scorers = Rewards("scores", scores)
        self.has_scores = bool(self._scorers.functions)
        self.rows_per_sample = samples
        self.temperature = temperature or 1.0
        self._greedy = samples == 1 and not temperature
        self._seed = 0
        self._to_score: dict[
            int, tuple[Any, prompts.Prompts]
        ] = {}  # a set is kept, so that its id is not reused
        self.sample_tokens = sample_tokens
        self.chunk = chunk
        self.predict_tokens = predict_tokens
        self._info: Mapping[str, Any] = {}
        self._vocab_size = 0
        self._model: nn.Module | None = None  # the one that was examined
        self._takes_packs = False
        self._scores_padding = False  # as Bamba's z-loss does
        self._head: ChunkedHead | None = None
        self._auxiliary: AuxiliaryLoss | None = None
        self._options: dict[str, Any] = {}
        self._bounds: Callable[[Tensor, bool], Tensor | None] | None = None  # if the model takes them
        self._unpacked_loss: Callable[..., Loss]

    def before_fit(self, trainer: Trainer) -> None:
        # On a GPU an id out of range is a device assertion, so what is known is compared beforehand.
        model = trainer.model
        info = trainer.data.info
        self._info = info
        self._seed = trainer.settings.seed
        for sets in (trainer.data.val, trainer.data.test) if self.has_scores else ():
            for each in sets.values() if isinstance(sets, Mapping) else [sets]:
                if hasattr(each, "prompts"):
                    self.to_score(each)
        self._vocab_size = info.get("vocab_size") or 0
        if (size := probes.vocabulary_of(model)) and size < self._vocab_size:
            raise small_vocabulary(size, self._vocab_size)
        if (limit := probes.context_of(model)) and limit < (info.get("context") or 0):
            raise InputError(
                f"The data has a context of {info['context']} tokens, but the model takes {limit} at most. "
                "Lower data.context, or raise the model's."
            )
        # Chunks round differently, so they are the default only for data that says how it is packed.
        chunked = "packed" in info if self.chunk is None else self.chunk > 0
        if not trainer.state.step and (self._vocab_size or probes.is_transformers(model)):
            with trainer.evaluating():
                probes.require_causal(model, self._vocab_size)
        self._examine(model, bool(info.get("packed")), chunked, trainer.evaluating)

    def _examine(self, model: nn.Module, packed: bool, chunked: bool, evaluating: Callable[[], Any]) -> None:
        """Try out what the model's loss holds, whether it takes packed rows, and whether its head can be chunked."""
        self._model = model
        self._options = probes.standing_options(model)
        self._takes_packs = False
        self._head = None
        self._auxiliary = None
        self._bounds = None
        self._scores_padding = bool(getattr(getattr(model, "config", None), "z_loss_coefficient", 0))
        if probes.is_transformers(model):
            transformers_patches.apply(model)
        if not (packed or chunked or probes.is_transformers(model)):
            return
        with evaluating():
            if probes.has_auxiliary_loss(model):
                layers = probes.unwrapped(model).base_model
                self._auxiliary = standing_hook(layers, AuxiliaryLoss, with_kwargs=True)
            self._takes_packs = packed and probes.keeps_apart(model)
            device = next(model.parameters()).device
            fast = self._takes_packs and attention.has_kernel(device) and attention.passes_trial(device)
            if fast and transformers_patches.takes_bounds(model):
                self._bounds = torch.compiler.disable(bounds_for_kernel)
            self._head = find_head(model, self.chunk) if chunked else None
            if self._auxiliary and self._head:
                ids = probes.tokens(model, 2)
                terms = [self._forward(model, ids, ids, head)[1] for head in (self._head, None)]
                self._head = self._head if torch.allclose(*terms) else None  # Bamba's is of all the logits
        if packed and not self._takes_packs:
            # Their shapes are too many to compile, and a resume would compile others than the unbroken run.
            self._unpacked_loss = torch.compiler.disable(
                lambda *batch: self._loss_of_rows(model, *unpack(*batch))
            )
            log.info(
                "The model does not keep packed documents apart, so each is given a row of its own, uncompiled."
            )
        if chunked and self._head is None:
            log.info("The model's head cannot be applied in chunks, so the logits of a batch are held whole.")

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        positions = None
        if isinstance(batch, tuple | list) and len(batch) == 3:
            *batch, positions = batch
        inputs, targets = pair("next_token", batch)
        if self._model is not model:  # outside a trainer
            packed = positions is not None
            chunked = packed if self.chunk is None else self.chunk > 0
            self._examine(model, packed, chunked, partial(in_eval_mode, model))
        if positions is not None:
            check_positions(positions, targets)
            if not self._takes_packs:
                return self._unpacked_loss(inputs, targets, positions)
        return self._loss_of_rows(model, inputs, targets, positions)

    def in_fixed_shape(self, batch: Any, rows: int) -> Any:
        """For the compiler: a batch of documents as `rows` rows of the whole context."""
        # Other data may be for a model that mixes rows.
        ours = (
            {"chat", "context"} <= self._info.keys() and isinstance(batch, tuple | list) and len(batch) <= 3
        )
        if not ours or self._scores_padding:
            return batch
        return tuple(map(partial(padded, rows, self._info["context"]), batch, (0, PADDING, None)))

    def _loss_of_rows(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, positions: Tensor | None = None
    ) -> Loss:
        head = self._head
        try:
            output, term = self._forward(model, inputs, targets, head, positions)
        except IndexError:
            refuse_short_tables(model, inputs)
            raise
        one_row = positions is not None and probes.uses_flash(model)
        size = head.size if head else output.size(-1)
        if output.shape[:-1] != ((1, targets.numel()) if one_row else targets.shape):
            raise InputError(
                f"The model gave logits of shape {(*output.shape[:-1], size)} for targets of shape "
                f"{tuple(targets.shape)}. task=next_token needs (batch, position, vocabulary)."
            )
        if size < self._vocab_size:
            raise small_vocabulary(size, self._vocab_size)
        count = (targets != PADDING).sum()
        try:
            total = head.loss(output, targets) if head else cross_entropy(output, targets)
        except IndexError:
            if targets.max() >= size:
                raise small_vocabulary(size, int(targets.max()) + 1) from None
            raise InputError(f"The data has a negative target. Mark padding with {PADDING}.") from None
        return self._with_auxiliary(model, Loss(total, count), term)

    def _with_auxiliary(self, model: nn.Module, loss: Loss, term: Tensor | None) -> Loss:
        if term is None:
            return loss
        # The term depends on which rows share a micro-batch, so a score leaves it out.
        trained = model.training or torch.is_grad_enabled()
        total = loss.total + term * loss.count if trained else loss.total
        return Loss(total, loss.count, {**loss.metrics, "aux_loss": term * loss.count})

    def logits(self, model: nn.Module, inputs: Tensor, targets: Tensor, positions: Any = None) -> Logits:
        """For a task with another loss. Rows are padded on the right."""
        if self._model is not model:  # outside a trainer
            self._examine(model, positions is not None, self.chunk != 0, partial(in_eval_mode, model))
        values, term = self._forward(model, inputs, targets, self._head, positions)
        return Logits(values, self._head, term)

    def log_probs(self, model: nn.Module, inputs: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
        """Of each target, with 0 for padding."""
        return log_probs(self.logits(model, inputs, targets), targets, temperature)

    def _forward(
        self,
        model: nn.Module,
        inputs: Tensor,
        targets: Tensor,
        head: ChunkedHead | None,
        positions: Any = None,
    ) -> tuple[Tensor, Any]:
        """The logits, or with `head` its input; and the auxiliary loss, if the model has one."""
        packed = positions is not None
        given = {"position_ids": positions} if packed else {}
        bounds = self._bounds(positions, torch.compiler.is_compiling()) if packed and self._bounds else None
        if bounds is not None:
            given["document_bounds"] = bounds
        with ExitStack() as stack:
            if self._auxiliary:
                masked = self._scores_padding and not packed
                given |= stack.enter_context(
                    self._auxiliary.options(targets, chunked=bool(head), masked=masked)
                )
            if packed and probes.uses_flash(model):  # it finds the documents only in a batch of one row
                inputs = inputs.reshape(1, -1)
                given = {
                    key: each.reshape(1, -1) if torch.is_tensor(each) else each for key, each in given.items()
                }
            forward = partial(model, inputs, **self._options, **given)
            # On the CPU a look costs nothing, and spares rows of one document their mask.
            if probes.is_transformers(model) and not (packed and bounds is None and inputs.is_cpu):
                forward = partial(transformers_patches.masks.given, packed and bounds is None, forward)
            values, output = head.hidden(forward) if head else (None, forward())
        return probes.logits_of(
            output
        ) if values is None else values, output.loss if self._auxiliary else None

    @cached_property
    def _tokenizer(self) -> Any:
        given = self._info.get("tokenizer")
        return from_info(given) if hasattr(given, "decode") else None

    def predict(self, model: nn.Module, batch: Any) -> dict[str, list[Any]]:
        """The likeliest continuation of each sample, or drawn ones, as `text`, or without a tokenizer as `tokens`."""
        draws = None if self._greedy else prompts.Draws(self.rows_per_sample, self.temperature, self._seed)
        return prompts.predict(model, batch, self._tokenizer, self._info, self.predict_tokens, draws)

    def to_score(self, dataset: Any) -> prompts.Prompts:
        """A set's records. They are read once, so that all evaluations have the same."""
        if id(dataset) not in self._to_score:
            read = getattr(dataset, "scored_prompts", None) or getattr(dataset, "prompts", None)
            if read is None:
                raise InputError("task.scores needs records to answer. Use data=chat, or leave it out.")
            self._to_score[id(dataset)] = dataset, read().hold()
        return self._to_score[id(dataset)][1]

    def score_samples(self, model: nn.Module, batch: Any) -> dict[str, list[float]]:
        """What each of `scores` makes of each prompt's likeliest continuation."""
        queries = batch["queries"]
        texts = prompts.predict(model, batch, self._tokenizer, self._info, self.predict_tokens)["text"]
        rows = [
            self._scorers(text, each.answered(), each.place)
            for text, each in zip(texts, queries, strict=True)
        ]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def after_fit(self, trainer: Trainer) -> None:
        info = trainer.data.info
        if not self.sample_tokens or not hasattr(info.get("tokenizer"), "decode"):
            return
        tokenizer = from_info(info["tokenizer"])
        try:
            with trainer.evaluating():
                sample = show(trainer.model, tokenizer, info, tokens=self.sample_tokens)
        except RunError as error:
            log.warning("No sample. %s", error)
        else:
            log.info("A sample from the model:\n\n%s\n", sample.strip("\n"))


class AuxiliaryLoss:
    """Asks the model for its loss with no label that counts, which leaves the other terms.

    It is also a hook that keeps the mask from the layers. Padding on the right needs none there, and with one,
    transformers waits for the device to read it, and does not look for packed documents.
    """

    _open = False

    def __call__(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any] | None:
        return (arguments, {**options, "attention_mask": None}) if self._open else None

    @contextmanager
    def options(self, targets: Tensor, *, chunked: bool, masked: bool) -> Iterator[dict[str, Any]]:
        """For a call of the model inside. What follows a row's last target is padding."""
        mask = (targets != PADDING).flip(-1).cumsum(-1).flip(-1) > 0
        mask[0, 0].fill_(True)  # a mean over no tokens is not a number, and assigning would wait
        labels = torch.full_like(targets[:1, :1] if chunked else targets, PADDING)
        self._open = not masked
        try:
            yield {"attention_mask": mask.long(), "labels": labels, "num_items_in_batch": 1}
        finally:
            self._open = False


def bounds_for_kernel(positions: Tensor, compiled: bool) -> Tensor | None:
    """A hook may call the task outside autocast."""
    return attention.document_bounds(positions, compiled) if attention.has_kernel(positions.device) else None


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.element_size() < 4 and not torch.is_autocast_enabled(logits.device.type):
        logits = logits.float()  # a sum in half precision has three digits at most
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), targets.reshape(-1), reduction="sum")


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    try:
        with probes.keeping_modes(model), torch.no_grad(), torch.random.fork_rng([]):
            model.eval()
            yield
    finally:
        torch.clear_autocast_cache()  # its copies of the weights have no gradient


def padded(rows: int, length: int, tensor: Tensor, value: int | None) -> Tensor:
    """With no `value` it holds positions, and a row's padding is one more document."""
    rows = max(0, rows - len(tensor))
    columns = max(0, length - tensor.size(1))
    result = F.pad(tensor, (0, columns, 0, rows), value=value)
    if value is None:
        ramp = torch.arange(result.size(1), device=tensor.device)
        result[:, tensor.size(1) :] = ramp[:columns]
        result[len(tensor) :] = ramp
    known = None if tensor.is_cpu else on_host(tensor)
    return result if known is None else remember(result, padded(len(result), length, known, value))


def unpack(*batch: Tensor) -> tuple[Tensor, ...]:
    """A row for each document, padded on the right, where no causal model looks. The host lays them out."""
    inputs, targets, positions = (each.cpu() if (known := on_host(each)) is None else known for each in batch)
    rows = (positions == 0).flatten().cumsum(0).view_as(positions) - 1
    places = rows, positions.long()
    shape = int(rows.max()) + 1, int(positions.max()) + 1
    inputs = inputs.new_zeros(shape).index_put_(places, inputs)
    targets = targets.new_full(shape, PADDING).index_put_(places, targets)
    scored = targets != PADDING
    scored[0, 0] = True  # a loss needs a gradient even if it has no targets
    length = int(scored.any(0).nonzero().max()) + 1
    kept = (each[scored.any(1), :length] for each in (inputs, targets))
    return tuple(remember(each.to(batch[0].device, non_blocking=True), each) for each in kept)


def check_positions(positions: Any, targets: Tensor) -> None:
    """A mask in their place would pass for positions. Values are read only where that needs no waiting."""
    fits = isinstance(positions, Tensor) and positions.shape == targets.shape and positions.ndim == 2
    if not fits or (positions.is_cpu and not torch.compiler.is_compiling() and positions[:, 0].any()):
        raise InputError(
            "task=next_token needs batches of (inputs, targets), or of (inputs, targets, positions) in which "
            "each document counts from 0. Change the dataset, or write a task for it."
        )


def small_vocabulary(size: int, needed: int) -> InputError:
    return InputError(
        f"The model's vocabulary has {size} tokens, but the data needs {needed}. "
        f"Set model.vocab_size to {needed} or more, or use the tokenizer that the model was made for."
    )


def refuse_short_tables(model: nn.Module, inputs: Any) -> None:
    """Explain an IndexError, if an embedding is too short for the batch's ids or positions."""
    if not isinstance(inputs, Tensor) or inputs.dtype not in (torch.int64, torch.int32):
        return
    largest = int(inputs.max())
    length = inputs.size(-1)
    for name, table in model.named_modules():
        if isinstance(table, nn.Embedding) and table.num_embeddings < max(largest + 1, length):
            raise InputError(
                f"The model does not fit the data: {name or 'it'} has {table.num_embeddings} rows, "
                f"for ids up to {largest} in sequences of {length}. Raise the model's vocab_size or context."
            ) from None
