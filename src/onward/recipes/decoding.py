"""Token ids from a language model, for many prompts at once. None depends on its neighbours, but for rounding."""

import gc
import logging
import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onward.backend.device import is_out_of_memory, is_too_large
from onward.errors import RunError
from onward.recipes import gpt, probes

log = logging.getLogger(__name__)

CACHES = ("cache", "past_key_values")  # by the version of transformers
# Other kinds cut a row into blocks, at places that padding may move.
PADDED_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "attention", "conv", "mamba"}
NOT_FINITE = "The model's output is not finite, so there is nothing to sample. Try an earlier checkpoint."

Batching = Literal["padded", "unpadded", "none"]
_batchings: WeakKeyDictionary[nn.Module, Batching] = WeakKeyDictionary()


def can_generate(model: nn.Module) -> bool:
    """Whether it is a language model of transformers, with or without peft."""
    return hasattr(model, "prepare_inputs_for_generation")


class Drawn(NamedTuple):
    """What follows a prompt, without `end`, the id that ends it. `finish_reason` is stop, length or context."""

    ids: list[int]
    finish_reason: str
    end: int | None = None


class Request(NamedTuple):
    """A prompt, the most that may follow it, and the ids that stop it sooner. A `seed` alone decides its draws."""

    ids: list[int]
    tokens: int
    ends: Collection[int] = ()
    seed: str | None = None


class _Row(NamedTuple):
    number: int
    ids: list[int]
    tokens: int
    ends: Collection[int]
    seed: str


@dataclass(frozen=True)
class Decoder:
    """Draws ids below `vocabulary`. Past `limit` a text ends, or with `slide` loses its start."""

    model: nn.Module
    vocabulary: int
    temperature: float = 0.0
    top_k: int | None = None
    limit: int | None = None
    slide: bool = False

    @torch.no_grad()
    def __call__(self, requests: Sequence[Request], batch_size: int | None = None) -> list[Drawn]:
        """Unseeded draws follow from one of torch's global generator, the ids, and how many like them came before."""
        seed = int(torch.randint(2**62, ())) if self.temperature else 0
        seen: Counter[tuple[int, ...]] = Counter()
        rows = []
        for number, (ids, tokens, ends, own) in enumerate(requests):
            seen[tuple(ids)] += 1
            kept = ids[-self.limit :] if self.limit and self.slide else ids
            rows.append(_Row(number, kept, tokens, ends, own or f"{seed} {seen[tuple(ids)]} {ids}"))
        rows.sort(key=lambda row: -len(row.ids))
        waiting = list(self._groups(rows, batch_size or len(rows)))
        found: dict[int, Drawn] = {}
        while waiting:
            group, padded = waiting.pop()
            try:
                found |= self._decode(group, padded)
                continue
            except Exception as error:
                # The other ranks of a sharded model would be left inside the pass that failed.
                if _is_sharded(self.model) or len(group) == 1 or not is_too_large(error):
                    raise
            gc.collect()  # out here, where no traceback holds the cache
            log.debug(f"Ran out of memory with {len(group)} prompts, so they go in halves.")
            waiting += [(group[: len(group) // 2], padded), (group[len(group) // 2 :], padded)]
        return [found[number] for number in range(len(rows))]

    def _groups(self, rows: list[_Row], size: int) -> Iterator[tuple[list[_Row], bool]]:
        """Rows that go together, given the longest first, and whether they are padded on the left.

        If they are not, the longer ones are fed the rest of their prompts while the others write.
        """
        way = batching(self.model) if min(size, len(rows)) > 1 else "none"
        cached = can_generate(self.model) or _has_cache(self.model)
        tokens = max((row.tokens for row in rows), default=0)
        reach = min(self.limit or math.inf, _first_scale(self.model))
        fits = [row for row in rows if way == "padded" and len(row.ids) + tokens <= reach + 1]
        # Roughly, the tokens of a prompt that are read in the time of one more call.
        worth = 256 if next(self.model.parameters()).is_cpu else 8192
        for rest, padded in ((rows[: len(rows) - len(fits)], False), (fits, True)):
            group: list[_Row] = []
            for place, row in enumerate(rest):
                gap = len(group[0].ids) - len(row.ids) if group else 0
                waste = gap * (len(rest) - place) / worth if padded else gap * (1 if cached else 4)
                if waste > tokens or len(group) == (1 if way == "none" else size):
                    yield group, padded
                    group = []
                group.append(row)
            if group:
                yield group, padded

    def _decode(self, rows: list[_Row], padded: bool) -> dict[int, Drawn]:
        device = next(self.model.parameters()).device
        width = len(rows[0].ids)
        pads = [width - len(row.ids) if padded else 0 for row in rows]
        lines = [[0] * pad + row.ids for pad, row in zip(pads, rows, strict=True)]
        starts = [len(line) for line in lines]
        most = math.inf if self.slide or not self.limit else self.limit + 1
        wanted = [start + row.tokens for start, row in zip(starts, rows, strict=True)]
        stops = [int(min(each, most)) for each in wanted]
        reasons = ["length" if each <= most else "context" for each in wanted]
        chances = [random.Random(row.seed) for row in rows]
        given = torch.tensor([line + [-1] * (width - len(line)) for line in lines], device=device)
        first = column = min(starts)
        ids = given[:, :column]
        reader = Reader(self.model, torch.tensor(pads, device=device) if any(pads) else None, self.limit)
        held = list(range(len(rows)))  # the rows of the tensors
        ended: dict[int, int] = {}
        while live := [row for row in held if max(column, starts[row]) < stops[row]]:
            if len(live) < len(held) and reader.can_drop():
                places = torch.tensor([held.index(row) for row in live], device=device)
                ids, given, held = ids[places], given[places], live
                reader.keep(places)
            # To see what has stopped is to wait for the device. This wastes an eighth of the calls at most.
            steps = max(1, (column - first) // 8) if any(row.ends for row in rows) else 256
            steps = 1 if device.type == "cpu" else min(steps, max(stops[row] for row in live) - column)
            columns = range(column, column + steps)
            draws = None
            if self.temperature:
                numbers = [
                    [each >= starts[row] and chances[row].random() for row in held] for each in columns
                ]
                draws = torch.tensor(numbers, dtype=torch.float32, device=device)
            drawn = []
            for step, each in enumerate(columns):
                logits = reader(ids) if each > first else reader.begin(ids, [rows[row].ids for row in held])
                token = self._choose(logits, None if draws is None else draws[step])
                drawn.append(token)
                token = token.clamp(min=0)
                if each < width:
                    token = torch.where(given[:, each] < 0, token, given[:, each])
                ids = torch.cat([ids, token[:, None]], 1)
            for row, tokens in zip(held, torch.stack(drawn, 1).tolist(), strict=True):
                for chosen in tokens[max(0, starts[row] - column) : max(0, stops[row] - column)]:
                    if chosen < 0:
                        raise RunError(NOT_FINITE)
                    if chosen in rows[row].ends:
                        stops[row] = 0
                        reasons[row] = "stop"
                        ended[row] = chosen
                        break
                    lines[row].append(chosen)
            column += steps
        return {
            each.number: Drawn(lines[row][starts[row] :], reasons[row], ended.get(row))
            for row, each in enumerate(rows)
        }

    def _choose(self, logits: Tensor, draws: Tensor | None) -> Tensor:
        """A token for each row, or -1 where there is none. `draws` are uniform, and the same on every device."""
        logits = logits[:, : self.vocabulary]  # a model's may be padded beyond the tokenizer's
        best, token = logits.max(-1)
        if draws is not None:
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) - best[:, None]
            if self.top_k is not None and self.top_k < logits.size(1):
                logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
            weights = (logits / max(self.temperature, torch.finfo(logits.dtype).tiny)).exp()
            sums = (weights * 2**40).long().cumsum(-1)  # integers add up the same in any order
            point = (draws.to(logits.dtype) * sums[:, -1]).long().minimum(sums[:, -1] - 1)
            token = (sums <= point[:, None]).sum(-1)
        return torch.where(best.isfinite(), token, -1)


class Reader:
    """Gives the last logits of rows that grow by a token each time. `pads` counts each row's padding."""

    def __init__(self, model: nn.Module, pads: Tensor | None = None, limit: int | None = None) -> None:
        self._model = model
        self._pads = pads
        self._limit = limit
        self._first_scale = _first_scale(model)
        self._own = _has_cache(model)
        self._transformers = can_generate(model)
        self._takes = probes.parameters(model) if self._transformers else {}
        # Bamba does not count on from its cache. Learned positions, as RoBERTa's, need not start at 0.
        self._counts = self._transformers and hasattr(probes.unwrapped(model).config, "rope_parameters")
        self._past: dict[str, Any] = {}

    def begin(self, ids: Tensor, prompts: list[list[int]]) -> Tensor:
        """The first call. Neighbours with the same prompt have it read once, and then copy its cache."""
        new = [not row or prompt != prompts[row - 1] for row, prompt in enumerate(prompts)]
        if all(new):
            return self(ids)
        pads = self._pads
        firsts = torch.tensor([row for row, first in enumerate(new) if first], device=ids.device)
        self.keep(firsts)
        logits = self(ids[firsts])
        if not self.can_drop():
            self._pads = pads
            self._past = {}
            return self(ids)
        copies = torch.tensor(new, device=ids.device).cumsum(0) - 1
        self.keep(copies)
        return logits[copies]

    def __call__(self, ids: Tensor) -> Tensor:
        if self._limit and ids.size(1) > self._limit:
            ids = ids[:, -self._limit :]
            self._past = {}
        if ids.size(1) == self._first_scale + 1:  # all that is cached has the other scale
            self._past = {}
        positions = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
        if self._pads is not None:
            positions = positions - self._pads[:, None]
        if self._own:  # to which each token of padding is a document of its own
            self._past = self._past or {"cache": gpt.Cache()}
            output = self._model(ids, None if self._pads is None else positions.clamp(min=0), **self._past)
        else:
            output = self._call_transformers(ids, positions) if self._transformers else self._model(ids)
        return probes.logits_of(output)[:, -1]

    def _call_transformers(self, ids: Tensor, positions: Tensor) -> Any:
        new = slice(-1 if self._past else 0, None)
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        if self._pads is not None:
            mask = positions >= 0
            # To make a whole mask of a plain one, transformers waits for the device.
            options["attention_mask"] = mask[:, None, None] if self._sees_all() else mask.long()
        if "position_ids" in self._takes and (self._pads is not None or (self._past and self._counts)):
            options["position_ids"] = positions[:, new].clamp(min=0)
        output = self._model(ids[:, new], use_cache=True, **options, **self._past)
        self._past = next(({name: output[name]} for name in CACHES if name in output), {})
        return output

    def _sees_all(self) -> bool:
        """Whether every layer attends to all that is cached, with a mask that it only passes to torch."""
        config = _text_config(self._model)
        kinds = {
            type(layer).__name__ for cache in self._past.values() for layer in getattr(cache, "layers", ())
        }
        plain = kinds == {"DynamicLayer"} and not getattr(config, "sliding_window", None)
        return plain and self._counts and config._attn_implementation == "sdpa"

    def can_drop(self) -> bool:
        """A model's own kind of cache may hold more than it selects from."""
        return self._own or all(type(each).__name__ == "DynamicCache" for each in self._past.values())

    def keep(self, rows: Tensor) -> None:
        self._pads = None if self._pads is None else self._pads[rows]
        for cache in self._past.values():
            cache.reorder_cache(rows)


def _is_sharded(model: nn.Module) -> bool:
    return any(hasattr(each, "unshard") for each in model.modules())


@contextmanager
def in_step(model: nn.Module) -> Iterator[None]:
    """Lets each rank decode prompts of its own. One that is done serves its shards until the others are too."""
    if not _is_sharded(model):
        yield
        return
    device = next(model.parameters()).device

    def any_is_busy(own: bool) -> bool:
        busy = torch.tensor([int(own)], device=device)
        torch.distributed.all_reduce(busy)
        return bool(busy)

    def announce(*_: object) -> None:
        any_is_busy(True)

    with model.register_forward_pre_hook(announce):
        yield
    while any_is_busy(False):
        probes.call(model, torch.zeros(1, 1, dtype=torch.long, device=device))


def _has_cache(model: nn.Module) -> bool:
    return isinstance(model, gpt.GPT) and "cache" in probes.parameters(model)


def _text_config(model: Any) -> Any:
    return model.config.get_text_config() if can_generate(model) else None


def _first_scale(model: nn.Module) -> float:
    """LongRoPE rescales every row of a batch once one is longer than this."""
    rope = getattr(_text_config(model), "rope_parameters", None) or {}
    return (
        float(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else math.inf
    )


def batching(model: nn.Module) -> Batching:
    """The best way in which a row of a batch has the logits that it has alone."""
    if not can_generate(model):
        return "padded" if _has_cache(model) else "unpadded"
    # What leaks through a recurrent layer's convolution depends on the weights, which may have changed.
    recurrent = any(isinstance(each, nn.Conv1d) for each in model.modules())
    if recurrent or model not in _batchings:
        plain = PADDED_LAYERS.issuperset(getattr(_text_config(model), "layer_types", None) or ())
        # Only such a leak is subtle. Other faults are far above what a deep model makes of its rounding.
        if plain and _agrees(model, padded=True, slack=1 if recurrent else 5):
            _batchings[model] = "padded"
        else:
            _batchings[model] = "unpadded" if _agrees(model, padded=False) else "none"
    return _batchings[model]


def _agrees(model: nn.Module, *, padded: bool, slack: int = 5) -> bool:
    """Tries the middle one of three rows. RWKV mixes the rows of a batch only if they have one token."""
    ids = probes.tokens(model, 3)[:, : None if padded else 2]
    pad = ids.size(1) // 2 if padded else 0
    alone = probes.logits_of(probes.call(model, ids[1:2, pad:]))[0, -2:].float()
    reader = Reader(model, torch.tensor([0, pad, 0], device=ids.device) if padded else None)
    try:
        together = torch.stack([reader(ids[:, :-1])[1], reader(ids)[1]]).float()
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        log.debug(f"The model takes no {'padding' if padded else 'batch'} with a cache: {error}")
        return False
    tolerance = max(probes.rounding(model), 0.0 if ids.is_cpu else 5e-3)  # a GPU may multiply in TF32
    if next(model.parameters()).dtype == torch.float64:
        tolerance = 1e-6  # transformers computes its norms in float32
    return bool((together - alone).norm() <= slack * tolerance * alone.norm())
