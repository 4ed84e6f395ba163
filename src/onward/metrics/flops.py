"""Model FLOPs utilisation: the arithmetic that an update needs, against what the devices could do.

The FLOPs are counted by watching the operators of a real update, so none of the user's code runs again.

torch's `FlopCounterMode` will not do (2.13). A compiled function that is called under it runs uncompiled from then
on. And against the closed forms it counts 0.90 of a small GPT on a CPU, 1.17 with recomputation, and 3.3 of a
depthwise convolution.
"""

import logging
import math
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from onward.backend import compat, operators
from onward.backend.device import Device
from onward.backend.tensors import map_tensors
from onward.data.batch import Batch
from onward.parallel.ranks import Ranks

log = logging.getLogger(__name__)

# Dense TFLOP/s in bf16 or fp16. The first that matches a device's name holds.
_PEAKS = {
    "A100": 312,
    "L40S": 362,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H[12]00": 989,
    "MI300X": 1300,
    "B200": 2250,
}
_NOT_WATCHING = nullcontext()


def peak(name: str, precision: str) -> float | None:
    """A device's FLOP/s, if they are known. A MIG slice has only a part of them."""
    if precision not in ("bf16", "fp16") or "MIG" in name:
        return None
    return next((each * 1e12 for model, each in _PEAKS.items() if re.search(rf"\b{model}\b", name)), None)


def _product(left: Tensor, right: Tensor) -> int:
    sparse = left.layout is not torch.strided or right.layout is not torch.strided
    return 0 if sparse else 2 * left.numel() * right.shape[-1]


def _attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    """By convention, a causal mask saves nothing."""
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _varlen_attention(query: Tensor, longest: int) -> int:
    """As much as with a mask, so that the count does not depend on the batch that it was taken of."""
    return 4 * query.numel() * longest


def _convolution(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool) -> int:
    return 2 * (inputs if transposed else outputs).numel() * math.prod(weight.shape[1:])


def _recurrence(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * sum(each.numel() for each in weights if each.ndim == 2)


# Where an operator's two factors are among its arguments.
_PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm", "_grouped_mm"], slice(0, 2)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm"], slice(1, 3)),
}
_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
# From an operator's arguments and result.
_FORMULAS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    **dict.fromkeys(_ATTENTIONS, lambda given, _: _attention(*given[:3])),
    # Its kernel computes the scores again, which like all recomputation is not counted.
    **{f"{name}_backward": lambda given, _: 2 * _attention(*given[1:4]) for name in _ATTENTIONS},
    "_flash_attention_forward": lambda given, _: _varlen_attention(given[0], given[6]),
    "_flash_attention_backward": lambda given, _: 2 * _varlen_attention(given[1], given[9]),
    "convolution": lambda given, result: _convolution(given[0], given[1], result, given[6]),
    "convolution_backward": lambda given, _: (
        sum(given[10][:2]) * _convolution(given[1], given[2], given[0], given[7])
    ),
    "_cudnn_rnn": lambda given, _: _recurrence(given[0], given[1]),
    "_cudnn_rnn_backward": lambda given, _: (1 + given[-1][3]) * _recurrence(given[0], given[1]),
}


class FlopCount:
    """Owns the sum over the products, convolutions and attention of forward and backward passes."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._flops = 0
        self._forward: set[Hashable] = set()  # the operations of the forward pass
        self._batched_forward = 0
        self._batched_compiled = 0
        self._inside = False

    @property
    def total(self) -> int:
        # A batched product's gradient looks just like its recomputation, but there are two gradients at most.
        return self._flops + min(self._batched_compiled, 2 * self._batched_forward)

    def watching(self) -> AbstractContextManager[None]:
        names = [name for name in [*_PRODUCTS, *_FORMULAS] if hasattr(torch.ops.aten, name)]
        return operators.wrapped(names, self._watch)

    def _watch(self, name: str, run: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        # One operator may be made of others, and the compiler tries some out.
        if self._inside or arguments[0].is_meta or compat.is_being_compiled():
            return run()
        self._inside = True
        try:
            result = run()
        finally:
            self._inside = False
        try:
            self._add(name, arguments, result)
        except Exception as error:  # such as a tensor that has no shape. The meter reports it
            self.error = error
        return result

    def _add(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        operation: Hashable = name
        if name in _PRODUCTS:
            factors = arguments[_PRODUCTS[name]]
            flops = _product(*factors)
            # In a product's gradients one factor is transposed, which tells them from the product.
            operation = tuple((each.shape, flops and each.stride(-1) == 1) for each in factors)
        else:
            flops = _FORMULAS[name](arguments, result)
        batched = name.endswith("bmm")
        node = compat.running_backward_node()
        compiled = node is not None and "CompiledFunction" in node.name()
        if node is None:
            self._forward.add(operation)
            self._batched_forward += flops if batched else 0
        elif compiled and batched:
            self._batched_compiled += flops
            return
        elif operation in self._forward and (compiled or torch.is_grad_enabled()):
            return  # recomputed
        self._flops += flops


class FlopMeter:
    """Owns the FLOPs for each element of a batch, and the elements of the open interval.

    This rank's batches stand for all ranks'. Counting elements lets the FLOPs follow a sequence's length.
    """

    def __init__(self, device: Device, ranks: Ranks, trainable: Callable[[], Hashable]) -> None:
        """`trainable` says what is not frozen. The FLOPs are counted once for each answer."""
        peaks = ranks.gather(peak(device.name, device.precision))
        self._peak = sum(filter(None, peaks)) if all(peaks) else None
        self._trainable = trainable
        self._known: dict[Hashable, float] = {}
        self._per_element = 0.0
        self._elements = 0.0
        self._batch: Batch | None = None
        self._count: FlopCount | None = None
        self._first = True  # which has compiling and other work of its own

    def watching(self, batch: Batch) -> AbstractContextManager[None]:
        """Around the forward and backward passes, of which an update may have several."""
        if self._peak is None:
            return _NOT_WATCHING
        if batch is not self._batch:
            self._batch = batch
            self._key = self._trainable()
            self._count = None if self._first or self._key in self._known else FlopCount()
            self._own_elements = _elements(batch)
        return self._count.watching() if self._count else _NOT_WATCHING

    def add(self) -> None:
        """The batch that was watched last has become an update."""
        batch = self._batch
        if batch is None:
            return
        if self._count and self._count.error:
            log.warning(f"speed/mfu is not logged, since the FLOPs could not be counted: {self._count.error}")
            self._peak = None
        elif self._count:
            self._known[self._key] = self._count.total / self._own_elements
        self._per_element = self._known.get(self._key, 0.0)
        self._elements += self._own_elements * batch.samples / sum(micro.size for micro in batch.micros)
        self._batch = self._count = None
        self._first = False

    def close_interval(self) -> float:
        """The seconds that the interval would have taken at the devices' peak. 0 if that is unknown."""
        flops = self._elements * self._per_element
        self._elements = 0.0
        return flops / self._peak if self._peak else 0.0


def _elements(batch: Batch) -> int:
    """Of this rank's tensors, or else its samples."""
    sizes = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor

    map_tensors([micro.data for micro in batch.micros], note)
    return sum(sizes) or sum(micro.size for micro in batch.micros)
