"""A decoder-only transformer. Without options it has GPT-2's layout, less the biases."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import InputError
from onward.recipes.attention import attend, document_mask, mask_of_bounds, suits_kernel
from onward.recipes.checks import Amount, Count, Fraction, Whole, checked

Angles = tuple[Tensor, Tensor]


def rotary_angles(length: int, size: int, like: Tensor, start: int = 0) -> Angles:
    """Cosines and signed sines, shaped to multiply (batch, position, head, size)."""
    # Half precision cannot tell late positions apart.
    dtype = torch.promote_types(like.dtype, torch.float32)
    rates = 10_000 ** (-torch.arange(0, size, 2, device=like.device, dtype=dtype) / size)
    angles = torch.arange(start, length, device=like.device, dtype=dtype)[:, None, None] * rates
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def aligned(vocabulary: int) -> int:
    """The width to compute logits at. A GPU multiplies several times more slowly at one such as 50,257."""
    return vocabulary + -vocabulary % 64 if vocabulary > 1024 else vocabulary


class AlignedLinear(nn.Linear):
    """Pads its product and not its weight, so neither the logits nor the stored shapes show it. It has no bias."""

    def forward(self, x: Tensor) -> Tensor:
        size, width = self.weight.shape
        if aligned(size) == size or x.numel() < width * width:  # few positions are not worth the copy
            return F.linear(x, self.weight)
        return F.linear(x, F.pad(self.weight, (0, 0, 0, aligned(size) - size)))[..., :size]


class Cache:
    """Each layer's keys and values, of the `length` tokens that a GPT has read."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def extend(self, layer: nn.Module, *new: Tensor) -> list[Tensor]:
        pairs = zip(self._layers.get(layer, ()), new, strict=False)
        self._layers[layer] = [torch.cat(pair, 2) for pair in pairs] or [each.contiguous() for each in new]
        return self._layers[layer]

    def reorder_cache(self, rows: Tensor) -> None:
        for layer, pair in self._layers.items():
            self._layers[layer] = [each[rows] for each in pair]


class Attention(nn.Module):
    """Causal self-attention and its two projections."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool, qk_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qk_norm = qk_norm
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(
        self, x: Tensor, angles: Angles | None, mask: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """A `mask` of one dimension has the documents' bounds."""
        qk, v = self.qkv(x).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, dim=2)
        size = v.size(-1)
        if self.qk_norm:
            qk = F.layer_norm(qk, (size,))
        if angles is not None:
            qk = qk * angles[0] + qk.roll(size // 2, -1) * angles[1]
        q, k, v = (each.transpose(1, 2) for each in (*qk.to(v.dtype).chunk(2, dim=2), v))
        if cache is not None:
            k, v = cache.extend(self, k, v)
        dropout = self.dropout if self.training else 0.0
        if mask is not None and mask.ndim == 1 and suits_kernel(q, v, dropout):
            mixed = attend(q, k, v, mask)
        else:
            mask = mask_of_bounds(mask, q) if mask is not None and mask.ndim == 1 else mask
            causal = mask is None and not (cache and cache.length)
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal).transpose(1, 2)
        result: Tensor = self.out(mixed.flatten(2))
        return result


class SquaredReLU(nn.Module):
    """`relu(x) ** 2`, with no parameters."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class Block(nn.Module):
    """Attention and an MLP, each behind a norm and added to the residual stream."""

    def __init__(
        self, width: int, attention: Attention, activation: nn.Module, bias: bool, std: float, layers: int
    ) -> None:
        super().__init__()
        self.std = std
        self.layers = layers
        self.dropout = attention.dropout
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = attention
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, 4 * width, bias)
        self.activation = activation
        self.down = nn.Linear(4 * width, width, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Each block adds to the residual stream twice; this keeps the stream's variance free of the depth.
        residual = self.std / math.sqrt(2 * self.layers)
        layers = (self.attention.qkv, self.attention.out, self.up, self.down)
        for layer, std in zip(layers, (self.std, residual, self.std, residual), strict=True):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(
        self, x: Tensor, angles: Angles | None, mask: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        mixed = self.attention(self.attention_norm(x), angles, mask, cache)
        x = x + F.dropout(mixed, self.dropout, self.training)
        update: Tensor = self.down(self.activation(self.up(self.mlp_norm(x))))
        return x + F.dropout(update, self.dropout, self.training)


class GPT(nn.Module):
    """Maps token ids (batch, position) to logits (batch, position, vocabulary).

    With `position_ids`, each 0 among them begins a document that sees nothing before it.
    With a `cache`, each call has one token more than the last, and only that token has logits.
    """

    @checked("model")
    def __init__(
        self,
        vocab_size: Count | None = None,
        context: Count | None = None,
        layers: Count = 4,
        heads: Count = 4,
        width: Count = 128,
        dropout: Fraction = 0.0,
        bias: bool = False,
        tied: bool = True,
        rotary: bool = False,
        qk_norm: bool = False,
        activation: str = "gelu",
        bigrams: Whole = 0,
        init_std: Amount = 0.02,
    ) -> None:
        super().__init__()
        if vocab_size is None:
            raise InputError(
                "model=gpt needs a vocabulary, and the data does not give one. "
                "Set model.vocab_size if the data is token ids; otherwise choose another model."
            )
        self.vocab_size = vocab_size
        self.context = context or 1024
        self.std = init_std
        self.head_size = width // heads
        if width % (multiple := 2 * heads if rotary else heads):
            raise InputError(
                f"model.width={width} cannot be split over model.heads={heads}. "
                f"Make the width a multiple of {multiple}."
            )
        if activation not in ("gelu", "squared_relu"):
            raise InputError(f"model.activation={activation} is unknown. Write gelu or squared_relu.")
        nonlinear = nn.GELU if activation == "gelu" else SquaredReLU

        self.embedding = nn.Embedding(self.vocab_size, width)
        self.bigrams = nn.Embedding(bigrams, width) if bigrams else None
        self.positions = None if rotary else nn.Embedding(self.context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(width, Attention(width, heads, dropout, bias, qk_norm), nonlinear(), bias, self.std, layers)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=bias)
        self.head = AlignedLinear(width, self.vocab_size, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in (self.embedding, self.bigrams, self.positions, self.head):
            if layer is not None:
                nn.init.normal_(layer.weight, std=self.std)

    def forward(
        self,
        tokens: Tensor,
        position_ids: Tensor | None = None,
        document_bounds: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        if tokens.ndim != 2 or tokens.dtype not in (torch.int64, torch.int32):
            raise InputError(
                f"model=gpt reads int64 token ids of shape (batch, position), but got {tokens.dtype} "
                f"of shape {tuple(tokens.shape)}. Choose another model, or other data."
            )
        if (length := tokens.size(1)) > self.context:
            raise InputError(
                f"The data has sequences of {length} tokens, but model.context is {self.context}. "
                f"Set model.context={length}, or shorten them."
            )
        start = 0 if cache is None else cache.length
        x = self.embedding(tokens[:, start:])
        angles = None
        if self.bigrams is not None:
            # Attention takes many updates to learn to look one token back. A table of pairs starts there.
            previous = F.pad(tokens + 1, (1, -1)).long()
            if position_ids is not None:
                previous = previous * (position_ids > 0)
            pairs = previous * self.vocab_size + tokens
            x = x + self.bigrams(pairs[:, start:] % self.bigrams.num_embeddings)
        if self.positions is None:
            # Only distances count, so a document may begin at any angle.
            angles = rotary_angles(length, self.head_size, x, start)
        else:
            x = x + self.positions(
                torch.arange(start, length, device=x.device)
                if position_ids is None
                else position_ids[:, start:]
            )
        x = self.dropout(x)
        mask = document_bounds
        if start and position_ids is not None:
            mask = (torch.arange(length, device=x.device) >= start - position_ids[:, start:])[:, None, None]
        elif mask is None and position_ids is not None:
            mask = document_mask(position_ids)
        for block in self.blocks:
            x = block(x, angles, mask, cache)
        if cache is not None:
            cache.length = length
            x = x[:, -1:]
        logits: Tensor = self.head(self.norm(x))
        return logits
