"""A replica of the model on every rank, with sums whose rounding does not depend on how many ranks there are."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import nn

from onward.config import fields
from onward.config.schema import Settings
from onward.errors import InputError
from onward.parallel.strategy import Strategy

# A gradient of the whole model: one flat tensor for each type of parameter.
Flats = list[torch.Tensor]


@lru_cache(maxsize=8)
def _nodes(count: int) -> frozenset[range]:
    """The tree over `count` micro-batches. Each node is halved, and the first half takes the odd one."""
    found = [range(count)]
    for node in found:
        half = math.ceil(len(node) / 2)
        found += [node[:half], node[half:]] if len(node) > 1 else []
    return frozenset(found)


class Tree:
    """Owns the sums of those nodes that still wait for their sibling. They must come in order."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.sums: dict[range, Flats] = {}

    def add(self, node: range, flats: Flats) -> None:
        while self.sums and (parent := range(next(reversed(self.sums)).start, node.stop)) in _nodes(
            self.count
        ):
            for own, sibling in zip(flats, self.sums.popitem()[1], strict=True):
                own += sibling
            node = parent
        self.sums[node] = flats


def _share(count: int, rank: int, ranks: int) -> range:
    """A rank's micro-batches. They are neighbours, so that it can add up most of them by itself."""
    each = math.ceil(count / ranks)
    return range(count)[rank * each : (rank + 1) * each]


@lru_cache(maxsize=8)
def _rounds(count: int, ranks: int) -> list[list[range | None]]:
    """For each round of the exchange, the node that each rank sends."""
    trees = [Tree(count) for _ in range(ranks)]
    for rank, tree in enumerate(trees):
        for index in _share(count, rank, ranks):
            tree.add(range(index, index + 1), [])
    left = [iter(tree.sums) for tree in trees]
    return [[next(nodes, None) for nodes in left] for _ in range(max(len(tree.sums) for tree in trees))]


class Elastic(Strategy):
    """Gradients are added in one fixed tree over the micro-batches, whichever ranks have computed them.

    Each rank adds up the nodes that lie within its share. For the rest it takes one slice of every rank's nodes,
    and all then gather the slices. With one node a rank, that moves as many bytes as an all-reduce.
    """

    elastic = True

    def __init__(self, threads: int = 1) -> None:
        self.threads = fields.check("strategy.threads", threads, int)
        if self.threads < 1:
            raise InputError(f"strategy.threads={threads} must be 1 or more.")

    def check(self, settings: Settings, ranks: int) -> None:
        if not isinstance(settings.micro_batch_size, int):
            raise InputError(
                f"strategy=elastic needs a fixed micro_batch_size, since {settings.micro_batch_size or 'null'} "
                "would follow the ranks. Set it to batch_size over the most ranks that you may use, or less."
            )

    def rewrap(self, *, gradients_kept: bool) -> None:
        self.gradients_may_overlap = gradients_kept
        self._groups: dict[torch.dtype, list[tuple[nn.Parameter, tuple[int, ...]]]] = {}
        for each in self.module.model.parameters():
            if each.requires_grad:  # a fused optimizer needs the gradient laid out like its parameter
                strides = torch.empty_like(each, device="meta").stride()
                self._groups.setdefault(each.dtype, []).append((each, strides))

    def begin(self, micro_batches: int) -> None:
        self._tree = Tree(micro_batches)
        self._own = iter(_share(micro_batches, self.mesh.ranks.rank, self.mesh.ranks.size))
        self._used: set[int] = set()

    def _empty(self) -> Flats:
        """Real numbers, padded at the end so that each rank's slice is as long."""
        step = 2 * self.mesh.ranks.size
        flats = []
        for dtype, group in self._groups.items():
            length = sum(each.numel() for each, _ in group) * (1 + dtype.is_complex)
            flats.append(
                torch.empty(length + -length % step, dtype=dtype.to_real(), device=self.device.torch)
            )
        return flats

    def _views(self, flats: Flats) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        for flat, (dtype, group) in zip(flats, self._groups.items(), strict=True):
            typed = flat.view(dtype)
            start = 0
            for each, strides in group:
                yield each, typed.as_strided(each.shape, strides, start)
                start += each.numel()

    def backward(self, loss: torch.Tensor | None, *, last: bool) -> None:
        index = next(self._own, None)
        if index is None:  # a stand-in
            return
        super().backward(loss, last=last)
        flats = self._empty()
        for each, view in self._views(flats):
            if each.grad is None:
                view.zero_()
            else:
                view.copy_(each.grad.detach().to_dense())
                each.grad = None
                self._used.add(id(each))
        self._tree.add(range(index, index + 1), flats)

    def exchange(self, parameters: Sequence[nn.Parameter]) -> Sequence[int]:
        whole = self._tree.sums.popitem()[1] if self.mesh.ranks.size == 1 else self._over_ranks()
        for each, view in self._views(whole):
            each.grad = view
        return [index for index, each in enumerate(parameters) if id(each) not in self._used]

    def _over_ranks(self) -> Flats:
        size = self.mesh.ranks.size
        slices: dict[range, Flats] = {}
        for nodes in _rounds(self._tree.count, size):
            own = nodes[self.mesh.ranks.rank]
            taken = self._empty()
            sent = self._tree.sums.pop(own) if own else [each[:0] for each in taken]
            for into, flat in zip(taken, sent, strict=True):
                lengths = [len(into) // size if node else 0 for node in nodes]
                dist.all_to_all_single(into[: sum(lengths)], flat, lengths, [len(flat) // size] * size)
            for place, node in enumerate(filter(None, nodes)):
                slices[node] = [each.view(size, -1)[place] for each in taken]
        tree = Tree(self._tree.count)
        for node in sorted(slices, key=lambda each: each.start):
            tree.add(node, slices.pop(node))
        whole = self._empty()
        for flat, part in zip(whole, tree.sums.popitem()[1], strict=True):
            dist.all_gather(list(flat.view(size, -1)), part)
        return whole
