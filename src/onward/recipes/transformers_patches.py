"""Wraps the functions of transformers that make a GPU wait or rule out its fast kernels, whatever the settings."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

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


@cache
def apply() -> None:
    """For good, since a compiled model and a recomputed layer must find the same functions each time."""
    from transformers import AttentionInterface, PreTrainedModel, masking_utils
    from transformers.integrations import moe
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    find_documents = masking_utils.find_packed_sequence_indices
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    grouped_linear = moe._grouped_linear
    warn_of_padding: Any = PreTrainedModel.warn_if_padding_and_no_attention_mask

    def look_for_padding(*arguments: Any, **options: Any) -> None:
        if masks.separate is None:  # the task's is on the right, and needs no mask
            warn_of_padding(*arguments, **options)

    def documents(position_ids: Tensor) -> Tensor | None:
        if masks.separate is None:
            return find_documents(position_ids)
        return (position_ids == 0).cumsum(-1) if masks.separate else None

    def attend(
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

    def experts(inputs: Tensor, weight: Tensor, *more: Any, **options: Any) -> Any:
        """Autocast leaves grouped products alone, and in float32 they are a loop. Their rows must align to 16 bytes."""
        kind = weight.device.type
        aligned = weight.size(-1) % 8 == 0 and weight.size(-2) % 8 == 0
        if torch.is_autocast_enabled(kind) and weight.dtype == torch.float32 and aligned:
            weight = weight.to(torch.get_autocast_dtype(kind))
        return grouped_linear(inputs, weight, *more, **options)

    vars(masking_utils).update(find_packed_sequence_indices=documents)
    PreTrainedModel.warn_if_padding_and_no_attention_mask = look_for_padding  # type: ignore[method-assign]
    AttentionInterface.register("sdpa", attend)
    vars(moe).update(_grouped_linear=experts)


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
