"""Labelled images in memory, fetched and augmented a batch at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from onward.recipes import checks
from onward.recipes.windows import digest


class Images:
    """`pixels` are bytes, shaped (image, channel, row, column). Samples are floats from 0 to 1, and a label.

    `flip` mirrors half of the images, and `shift` moves each by up to that many pixels both ways.
    """

    def __init__(
        self, pixels: NDArray[np.uint8], labels: NDArray[Any], flip: bool = False, shift: int = 0
    ) -> None:
        self.pixels = pixels
        self.labels = labels.astype(np.int64)
        self.flip = checks.flag("data.flip", flip)
        self.shift = checks.whole("data.shift", shift, least=0)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.pixels, self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        chosen = np.asarray(indices)
        images = torch.from_numpy(self.pixels[chosen])
        count, _, height, width = images.shape
        if self.shift:
            crops = F.pad(images, (self.shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
            top, left = torch.randint(2 * self.shift + 1, (2, count))
            images = crops[torch.arange(count), :, top, left]
        if self.flip:
            images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(-1), images)
        return images / 255, torch.from_numpy(self.labels[chosen])
