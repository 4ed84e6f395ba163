"""`model=mlp` and `model=cnn`."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from onward import InputError
from onward.recipes.checks import Count, Fraction, checked, whole

Sizes = Sequence[int] | int


def sizes(key: str, value: Sizes) -> list[int]:
    several = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [whole(key, size) for size in several]


def dimensions(model: str, input_shape: Sizes | None, num_classes: int | None) -> tuple[list[int], int]:
    if input_shape is None or num_classes is None:
        raise InputError(
            f"model={model} needs an input shape and a number of classes, and the data does not give them. "
            "Set model.input_shape and model.num_classes, or choose another model."
        )
    return sizes("model.input_shape", input_shape), num_classes


def input_error(expected: list[int], x: Tensor) -> InputError:
    if not x.is_floating_point():
        return InputError(f"The model reads floats, but the data gives {x.dtype}. Convert it in the dataset.")
    return InputError(
        f"The data has samples of shape {list(x.shape[1:])}, but model.input_shape is {expected}. "
        "Make them agree."
    )


class MLP(nn.Module):
    """Hidden layers and a linear head. It flattens each sample, whatever its shape."""

    @checked("model")
    def __init__(
        self,
        input_shape: Sizes | None = None,
        num_classes: Count | None = None,
        hidden: Sizes = (256, 128),
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self.input_shape, classes = dimensions("mlp", input_shape, num_classes)
        widths = [math.prod(self.input_shape), *sizes("model.hidden", hidden)]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        if math.prod(x.shape[1:]) != math.prod(self.input_shape) or not x.is_floating_point():
            raise input_error(self.input_shape, x)
        x = x.reshape(len(x), -1)
        for layer in self.layers:
            x = self.dropout(layer(x).relu())
        logits: Tensor = self.head(x)
        return logits


class CNN(nn.Module):
    """A stage for each of `channels`, which halves the image, and then a linear head."""

    @checked("model")
    def __init__(
        self,
        input_shape: Sizes | None = None,
        num_classes: Count | None = None,
        channels: Sizes = (32, 64, 128),
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self.input_shape, classes = dimensions("cnn", input_shape, num_classes)
        if len(self.input_shape) != 3:
            raise InputError(
                f"model=cnn reads images of shape [channels, height, width], not {self.input_shape}. "
                "Use model=mlp for other data."
            )
        widths = [self.input_shape[0], *sizes("model.channels", channels)]
        # Pooling comes first, so that the norm and the ReLU see a quarter of the values.
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1, bias=False),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.BatchNorm2d(after),
                nn.ReLU(),
            )
            for before, after in pairwise(widths)
        )
        area = math.prod(math.ceil(side / 2 ** len(self.stages)) for side in self.input_shape[1:])
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1] * area, classes)

    def forward(self, x: Tensor) -> Tensor:
        if list(x.shape[1:]) != self.input_shape or not x.is_floating_point():
            raise input_error(self.input_shape, x)
        x = x.to(memory_format=torch.channels_last)  # Convolution and pooling are much faster so on a CPU.
        for stage in self.stages:
            x = stage(x)
        logits: Tensor = self.head(self.dropout(x.flatten(1)))
        return logits
