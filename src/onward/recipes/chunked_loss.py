"""Cross-entropy a few positions at a time, so that the logits of a whole batch never exist at once.

The model runs as always, but its head is handed one position. The head is then applied here, chunk by chunk.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onward.host_copies import on_host
from onward.recipes import probes
from onward.recipes.gpt import AlignedLinear, aligned
from onward.recipes.windows import PADDING

# Logits in a chunk. A GPU needs larger products to be busy.
CPU_LOGITS = 1 << 22
GPU_LOGITS = 1 << 27
COMPILED_GPU_LOGITS = 1 << 29  # it needs no copies in float32
FEWEST_ROWS = 128
# The settings by which models of transformers change what their head returns.
SCALES = ("logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier")
CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass(frozen=True)
class Tail:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = self(logits)
        return F.cross_entropy(logits.to(at_least_float32(logits.dtype)), targets, reduction="sum")

    def gradient_and_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            loss = self.loss(logits.requires_grad_(), targets)
        return torch.autograd.grad(loss, logits)[0], loss

    def fused(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The same in closed form, of which the compiler makes one kernel for the gradient."""
        changed = self(logits.to(at_least_float32(logits.dtype)))
        logs = changed.log_softmax(-1)
        hits = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
        slope = self.scale * (1 - (changed / self.cap) ** 2) if self.cap else self.scale
        gradient = torch.where(targets[:, None] == PADDING, 0, (logs.exp() - hits.to(logs.dtype)) * slope)
        return gradient.to(logits.dtype), F.nll_loss(logs, targets, reduction="sum")


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def standing_hook(module: nn.Module, kind: type, **options: bool) -> Any:
    """The module's one forward pre-hook of this kind. It stays on, or each call would compile anew."""
    hook: Any = next((each for each in module._forward_pre_hooks.values() if isinstance(each, kind)), None)
    if hook is None:
        module.register_forward_pre_hook(hook := kind(), **options)
    return hook


class Tap:
    """A hook that holds the head's input while it is open."""

    open = False
    hidden: Any = None

    def __call__(self, head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
        if not self.open:
            return None
        self.hidden = inputs[0]
        return (inputs[0][:1, :1].detach().clone(memory_format=torch.contiguous_format),)


class ChunkedHead:
    """Owns a model's head, with what is known to follow it."""

    def __init__(self, head: nn.Module, tail: Tail, size: int, rows: int | None) -> None:
        self.head = head
        self.tail = tail
        self.size = size
        self.rows = rows
        self.tap: Tap = standing_hook(head, Tap, prepend=True)
        # How many targets count differs with each batch, and the compiler would unroll the chunks.
        self._untraced: Callable[[Tensor, Tensor, bool], Tensor] = torch.compiler.disable(self._loss)
        self._compile = cache(partial(torch.compile, dynamic=False))

    def hidden(self, forward: Callable[[], Any]) -> tuple[Tensor, Any]:
        """What `forward` hands to the head, and what it returns."""
        self.tap.open = True
        try:
            output = forward()
            return self.tap.hidden, output
        finally:
            self.tap.open = False
            self.tap.hidden = None

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Called by compiled code, it compiles the loss of one chunk."""
        return self._untraced(hidden, targets, torch.compiler.is_compiling())

    def _loss(self, hidden: Tensor, targets: Tensor, compiled: bool) -> Tensor:
        rows = min(self.rows or usual_rows(self.size, hidden, compiled), targets.numel())
        chosen = _labelled(targets, self.size)
        hidden = _rows(hidden.flatten(0, -2), chosen)
        targets = _rows(targets.flatten(), chosen)
        kind = hidden.device.type
        autocast = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(kind) if autocast else hidden.dtype
        # In fp16, gradients that were taken before the loss is scaled would vanish.
        at_once = torch.is_grad_enabled() and dtype != torch.float16 and _is_plain(self.head)
        score: Callable[..., Any] = self.tail.gradient_and_loss if at_once else self.tail.loss
        if compiled:
            score = partial(_filled_up, self._compile(self.tail.fused if at_once else score), rows)
        if at_once:
            width = self.size if self.tail.cap else aligned(self.size)  # a cap would lift the padding
            total: Tensor = _Linear.apply(  # type: ignore[no-untyped-call]
                hidden.to(dtype), self.head.weight, self.head.bias, targets, score, rows, width
            )
            return total

        def chunk_loss(hidden: Tensor, targets: Tensor) -> Any:
            return score(self.head(hidden[None])[0], targets)

        loss = partial(checkpoint, chunk_loss, use_reentrant=False) if torch.is_grad_enabled() else chunk_loss
        return torch.stack(list(map(loss, hidden.split(rows), targets.split(rows)))).sum()


def usual_rows(size: int, values: Tensor, compiled: bool = False) -> int:
    # A power of two fills a GPU's tiles, and divides most batches.
    on_gpu = 1 << round(math.log2((COMPILED_GPU_LOGITS if compiled else GPU_LOGITS) / size))
    return max(FEWEST_ROWS, CPU_LOGITS // size if values.is_cpu else on_gpu)


def _labelled(targets: Tensor, size: int) -> Tensor | None:
    """The places that have a target, or None for all. To learn them from the device would be to wait for it."""
    if (known := on_host(targets)) is None:
        return None
    labelled = known != PADDING
    if (labelled & ((known < 0) | (known >= size))).any():
        raise IndexError("A target is outside the vocabulary.")
    if labelled.all():
        return None
    return (targets.flatten() == PADDING).byte().argsort(stable=True)[: int(labelled.sum())]


def _rows(values: Tensor, chosen: Tensor | None) -> Tensor:
    return values if chosen is None else values.index_select(0, chosen)


class Logits(NamedTuple):
    """A batch's logits, yet to be made by `head` from `values`. With no head, `values` are the logits."""

    values: Tensor
    head: ChunkedHead | None
    auxiliary: Tensor | None = None  # the model's own further loss

    @property
    def size(self) -> int:
        return self.head.size if self.head else self.values.size(-1)

    def of(self, rows: Tensor) -> Tensor:
        logits = self.head.tail(self.head.head(rows[None])[0]) if self.head else rows
        return logits.to(at_least_float32(logits.dtype))


def per_target(score: Callable[..., Tensor], targets: Tensor, *models: Logits) -> Tensor:
    """`score(targets, *logits)` in chunks of rows, laid out as `targets`, with 0 for padding.

    Its last dimension is the rows. No chunk's logits are kept: the backward pass makes them again.
    """
    if torch.compiler.is_compiling():
        return cast(Tensor, torch.compiler.disable(per_target)(score, targets, *models))
    first = models[0]
    chosen = _labelled(targets, first.size)
    rows = (first.head and first.head.rows) or usual_rows(first.size, first.values)
    columns = [targets.flatten().clamp(min=0), *(each.values.flatten(0, -2) for each in models)]

    def chunk(ids: Tensor, *values: Tensor) -> Tensor:
        return score(ids, *map(Logits.of, models, values))

    run = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
    scores = torch.cat(list(map(run, *(_rows(each, chosen).split(rows) for each in columns))), -1)
    if chosen is not None:
        scores = scores.new_zeros(*scores.shape[:-1], targets.numel()).index_copy(-1, chosen, scores)
    return scores.reshape(*scores.shape[:-1], *targets.shape).masked_fill(targets == PADDING, 0)


def log_probs(logits: Logits, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Of each target, with 0 for padding."""

    def score(ids: Tensor, values: Tensor) -> Tensor:
        return -F.cross_entropy(values if temperature == 1 else values / temperature, ids, reduction="none")

    return per_target(score, targets, logits)


def _filled_up(score: Callable[..., Any], rows: int, logits: Tensor, targets: Tensor) -> Any:
    """So that the compiler sees the last chunk in the shape of the others."""
    if missing := rows - len(targets):
        logits = F.pad(logits, (0, 0, 0, missing))
        targets = F.pad(targets, (0, missing), value=PADDING)
    return score(logits.contiguous(), targets.contiguous())


def _is_plain(head: nn.Module) -> bool:
    hooks = len(head._forward_pre_hooks) + len(head._forward_hooks) + len(head._backward_hooks)
    return type(head) in (nn.Linear, AlignedLinear) and hooks == 1 and "forward" not in vars(head)


class _Linear(torch.autograd.Function):
    """The loss behind a linear head. Each chunk's gradients are taken at once, so no product is made twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        targets: Tensor,
        score: Any,
        rows: int,
        width: int,
    ) -> Tensor:
        exact = at_least_float32(weight.dtype)
        size = len(weight)
        weight = weight.to(hidden.dtype)
        if width > size:
            weight = F.pad(weight, (0, 0, 0, width - size))
            bias = None if bias is None else F.pad(bias, (0, width - size))
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(each, dtype=exact) if needed else None
            for each, needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        )
        total = hidden.new_zeros((), dtype=exact)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = F.linear(hidden[chunk], weight, bias)
            logits[:, size:] = -torch.inf
            gradient, loss = score(logits, targets[chunk])
            gradient = gradient[: len(logits)]
            total += loss
            if of_hidden is not None:
                of_hidden[chunk] = gradient @ weight
            if of_weight is not None and gradient.dtype == exact:
                torch.addmm(of_weight, gradient.T, hidden[chunk], out=of_weight)
            elif of_weight is not None:
                of_weight += gradient.T @ hidden[chunk]
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=exact)
            del logits, loss, gradient  # before the next chunk's are made
        context.save_for_backward(
            of_hidden, *(each if each is None else each[:size] for each in (of_weight, of_bias))
        )
        return total

    @staticmethod
    @once_differentiable
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if each is None else each * factor for each in context.saved_tensors), *[None] * 4


def find_head(model: Any, rows: int | None) -> ChunkedHead | None:
    """None unless a trial shows that the logits follow from the head's output in a way that is known here."""
    head: Any
    if probes.is_transformers(model):
        head = model.get_output_embeddings()
    else:
        head = getattr(model, "lm_head", None) or getattr(model, "head", None)
    # Other kinds of head may mix positions. peft's adapters hold the layer that they adapt.
    adapter = getattr(head, "token_adapter", head)
    if not isinstance(linear := getattr(adapter, "base_layer", adapter), nn.Linear):
        return None
    with probes.keeping_modes(model):
        found = {_try_head(model.train(training), head) for training in (True, False)}
    tail = found.pop()
    return None if found or tail is None else ChunkedHead(head, tail, linear.out_features, rows)


def _try_head(model: Any, head: nn.Module) -> Tail | None:
    """Replace the head's output by known numbers, and see what the model makes of them."""
    inputs = torch.tensor([[0, 1], [1, 0]], device=next(model.parameters()).device)
    calls: list[tuple[Any, Tensor]] = []

    def replace(_: nn.Module, given: tuple[Any, ...], output: Tensor) -> Tensor:
        ramp = torch.linspace(-200, 200, output.numel(), device=output.device).view(output.shape)
        calls.append((given, ramp))
        torch.set_grad_enabled(True)  # so that a weight that is used from here on shows in the logits
        return ramp

    with torch.no_grad(), head.register_forward_hook(replace):
        logits = probes.logits_of(probes.call(model, inputs))
    if len(calls) != 1:
        return None
    given, ramp = calls[0]
    sharded = any(hasattr(each, "placements") for each in head.parameters())  # as a block of its own
    fits = len(given) == 1 and given[0].shape[:-1] == inputs.shape and logits.shape == ramp.shape
    if sharded or not fits or logits.requires_grad or ramp._version:
        return None
    if logits is ramp:
        return Tail()
    return next((tail for tail in _tails(model) if torch.allclose(tail(ramp), logits.float(), 1e-5)), None)


def _tails(model: Any) -> list[Tail]:
    """A trial shows only what a model does now. A subclass may change its scale as it trains, and nothing says so."""
    inner = probes.unwrapped(model)
    if not type(inner).__module__.startswith("transformers."):
        return []
    config = inner.config.get_text_config()
    scales = [value for name in SCALES if (value := getattr(config, name, None))]
    caps = [value for name in CAPS if (value := getattr(config, name, None))]
    return [Tail(*each) for each in product([1.0, *scales, *(1 / each for each in scales)], [None, *caps])]
