"""`data=idx`: MNIST, Fashion-MNIST and other sets in their format."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.checks import unreadable
from onward.recipes.files import expand, files_below, find_folder
from onward.recipes.image_folder import Images, test_images
from onward.recipes.windows import PADDING, collate


def find(folder: Path, part: str, kind: str) -> Path:
    """Unpacking tools change the dashes to dots, leave the archive beside the file, and add folders."""
    pattern = re.compile(rf"((.*[-_.])?(?:{part})[-_.]{kind}[-_.]idx\d[-_.]ubyte)(\.gz)?", re.IGNORECASE)
    matches = {file: match for file in files_below(folder) if (match := pattern.fullmatch(file.name))}
    if not matches:
        name = f"{part.partition('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise InputError(
            f"{folder} has no {name}, gzipped or not. Set data.path to the four IDX files' folder."
        )
    if len({(file.parent, match[2]) for file, match in matches.items() if file.parent.name != file.name}) > 1:
        raise InputError(
            f"{folder} has several sets: {abridge(matches, 3)}. Set data.path to a folder with one."
        )
    return next(iter(matches))


def read(file: Path, dimensions: int) -> NDArray[np.uint8]:
    damaged = InputError(f"{file} is cut short, or is not an IDX file of bytes. Download it again.")
    try:
        content = file.read_bytes()
    except OSError as error:
        raise unreadable(error) from None
    try:
        # Browsers unpack a download and keep its name, so the name says nothing.
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except (OSError, EOFError, zlib.error, struct.error):
        raise damaged from None
    header = 4 * (1 + dimensions)
    if magic != 0x800 + dimensions or len(content) != header + math.prod(shape):
        raise damaged
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def load(folder: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    pixels = read(file := find(folder, part, "images"), 3)
    labels = read(find(folder, part, "labels"), 1)
    if len(pixels) != len(labels) or not len(labels):
        raise InputError(
            f"{file} has {len(pixels)} images for {len(labels)} labels. Download both files again."
        )
    return pixels[:, None], labels


def idx(path: str | None = None, flip: bool = False, shift: int = 0, test_path: str | None = None) -> Data:
    """Trains on the training files and validates on the test files."""
    folder = find_folder("data.path", path)
    train = Images(*load(folder, "train"), flip, shift)
    val = Images(*load(folder, "t10k|test"))
    classes = int(max(train.labels.max(), val.labels.max())) + 1
    test = None if test_path is None else _new_images(test_path, classes, train.pixels.shape[-1])
    info = {"input_shape": [*train.pixels.shape[1:]], "num_classes": classes}
    return Data(train, val, test=test, collate=collate, info=info)


def _new_images(path: object, classes: int, size: int) -> Images:
    """An IDX file of images, which has no labels, or a folder of image files."""
    if (file := expand("data.test_path", path)).is_file():
        pixels = read(file, 3)
        return Images(pixels[:, None], np.full(len(pixels), PADDING))
    return test_images(path, [str(each) for each in range(classes)], size, 1)
