"""Wraps the functions of transformers that make a GPU wait or rule out its fast kernels, whatever the settings."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.recipes import attention, probes


class Masks:
    """While `separate` is not None, the library's masks need not read the positions to learn if rows are packed."""

    separate: bool | None = None
    on_trial = False  # a layer that is given a mask ignores the bounds

    def given(self, separate: bool | None, forward: Callable[[], Any]) -> Any:
        self.separate = separate
        try:
            return forward()
        finally:
            self.separate = None


masks = Masks()


def apply(model: nn.Module) -> None:
    """The wrappers pass on unchanged the calls of other models in the process."""
    _wrap_library()
    for module in model.modules():
        if any(each.ndim == 3 for each in module.parameters(recurse=False)):
            vars(module)["experts_follow_autocast"] = True


@cache
def _wrap_library() -> None:
    """For good, since a compiled model and a recomputed layer must find the same functions each time."""
    from transformers import AttentionInterface, PreTrainedModel, integrations, masking_utils
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    AttentionInterface.register("sdpa", _around(ALL_ATTENTION_FUNCTIONS["sdpa"], _attend))
    _wrap(masking_utils, "find_packed_sequence_indices", _documents)
    _wrap(PreTrainedModel, "warn_if_padding_and_no_attention_mask", _look_for_padding)
    moe = getattr(integrations, "moe", None)
    _wrap(moe, "grouped_mm_experts_forward", _experts)
    table: Any = getattr(moe, "ALL_EXPERTS_FUNCTIONS", {})
    if "grouped_mm" in table:
        table.register("grouped_mm", _around(table["grouped_mm"], _experts))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A release that lacks the name is only slower."""
    if hasattr(owner, name):
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike a partial, it can be a method."""
    return lambda *arguments, **options: wrapper(original, *arguments, **options)


def _look_for_padding(warn: Any, *arguments: Any, **options: Any) -> None:
    if masks.separate is None:  # the task's is on the right, and needs no mask
        warn(*arguments, **options)


def _documents(find: Any, position_ids: Tensor, *more: Any, **options: Any) -> Any:
    if masks.separate is None:
        return find(position_ids, *more, **options)
    return (position_ids == 0).cumsum(-1) if masks.separate else None


def _attend(
    sdpa: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *more: Any,
    **options: Any,
) -> Any:
    """Given `document_bounds`, it keeps the documents apart itself. A mask then has the rest, such as a window."""
    mask = attention_mask
    bounds = options.pop("document_bounds", None)
    if bounds is not None and not (masks.on_trial and mask is not None):
        extras = mask, options.get("position_bias"), options.get("softcap"), *more
        plain = all(each is None for each in extras)
        if plain and attention.suits_kernel(query, value, options.get("dropout", 0.0)):
            return attention.attend(query, key, value, bounds, options.get("scaling")), None
        own = attention.mask_of_bounds(bounds, query)
        if mask is not None and mask.is_floating_point():
            mask = mask.where(own, -torch.inf)
        else:
            mask = own if mask is None else own & mask
    return sdpa(module, query, key, value, mask, *more, **options)


def _experts(forward: Any, experts: Any, *arguments: Any, **options: Any) -> Any:
    """Autocast leaves grouped products alone, and in float32 they are a loop."""
    ours = getattr(experts, "experts_follow_autocast", False)
    return forward(_Autocast(experts) if ours else experts, *arguments, **options)


class _Autocast:
    """Stands for a layer of experts, with its weights in autocast's type if their rows then align to 16 bytes."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        if not (isinstance(value, Tensor) and value.ndim == 3 and value.dtype == torch.float32):
            return value
        kind = value.device.type
        aligned = value.size(1) % 8 == 0 and value.size(2) % 8 == 0
        return (
            value.to(torch.get_autocast_dtype(kind)) if aligned and torch.is_autocast_enabled(kind) else value
        )


def takes_bounds(model: Any) -> bool:
    """Whether `document_bounds` reach every layer, and keep the documents apart with no help from a mask."""
    if not probes.is_transformers(model):
        return "document_bounds" in probes.parameters(model)
    config = model.config.get_text_config()
    # Other layers find their chunks, or choose their keys, by the mask.
    usual = {"full_attention", "sliding_attention"}.issuperset(getattr(config, "layer_types", None) or ())
    usual &= not getattr(config, "attention_chunk_size", None)
    if not (usual and config._attn_implementation == "sdpa" and probes.takes(model, "document_bounds")):
        return False
    ids = probes.tokens(model, 2)
    half = ids.size(1) // 2
    one, other = ids[:, :half]
    inputs = torch.cat([one, one, other, one]).view(2, -1)
    positions = torch.arange(4 * half, device=ids.device).view(2, -1) % half
    bounds = torch.arange(5, device=ids.device, dtype=torch.int32) * half
    forward = partial(probes.call, model, inputs, position_ids=positions, document_bounds=bounds)
    masks.on_trial = True
    try:
        first, second, third, fourth = probes.logits_of(masks.given(False, forward)).float().reshape(4, -1)
    finally:
        masks.on_trial = False
    return bool((second - fourth).abs().max() < 1e-5 * (first - third).abs().max())
