"""`data=image_folder`: a folder of images for each class."""

import logging
import struct
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional as F

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.checks import Count, Fraction, Whole, checked
from onward.recipes.files import files_below, find_folder, hold_out, visible
from onward.recipes.orders import Weighted
from onward.recipes.windows import PADDING, collate, digest

log = logging.getLogger(__name__)

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
BITS_PER_SAMPLE = 258  # a TIFF's tag
DEPTHS = (8, 10, 12, 14, 16)
UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
Classes = dict[str, list[Path]]


class Images:
    """`pixels` are bytes, shaped (image, channel, row, column). Samples are floats from 0 to 1, and a label.

    `flip` mirrors half of the images, and `shift` moves each by up to that many pixels both ways.
    """

    @checked("data")
    def __init__(
        self, pixels: NDArray[np.uint8], labels: NDArray[Any], flip: bool = False, shift: Whole = 0
    ) -> None:
        self.pixels = pixels
        self.labels = labels.astype(np.int64)
        self.flip = flip
        self.shift = shift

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


def list_classes(folder: Path) -> Classes:
    classes: Classes = {}
    skipped = []
    for entry in visible(folder):
        files = files_below(entry) if entry.is_dir() else [entry]
        images = [file for file in files if entry.is_dir() and file.suffix.lower() in SUFFIXES]
        skipped += sorted(set(files) - set(images))
        if images:
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
        elif entry.is_dir():
            skipped.append(entry)
    if not classes:
        raise InputError(
            f"{folder} has no folders of images. Make one for each class, as in {folder}/cat/1.jpg."
        )
    if skipped:
        names = abridge((entry.relative_to(folder) for entry in skipped), 3)
        log.warning(f"Left out of {folder}, as no images of a class: {names}.", extra={"kept": True})
    return classes


def depth_of(image: Image.Image, values: NDArray[Any]) -> tuple[str, int]:
    """The kind of a deep grey image, and the bits that it needs. 0 bits are floats from 0 to 1.

    Cameras and scanners put 10, 12 or 14 bits in a file of 16, and the file does not say so.
    """
    if not (np.isfinite(values).all() and values.min() >= 0):
        raise ValueError("it has negative or non-finite values, so its black is unknown")
    if getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE) == (12,):
        return "12-bit TIFF", 12
    peak = values.max()
    needed = int(peak).bit_length()
    bits = 0 if image.mode == "F" and peak < 2 else next((each for each in DEPTHS if each >= needed), needed)
    return f"{image.format} {image.mode.partition(';')[0]}{8 * values.itemsize}", bits


def upright(image: Image.Image, file: Path) -> Image.Image:
    """Pillow's `exif_transpose` also writes all other tags back, and fails on any of an odd type."""
    image.load()  # a TIFF turns itself here
    try:
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error) as error:
        log.warning("The EXIF block of %s is unreadable (%s), so the image is not turned.", file, error)
        return image
    return image if turn is None else image.transpose(turn)


def decode(file: Path, size: int, channels: int, least_bits: int = 0) -> tuple[NDArray[np.uint8], str, int]:
    """The image upright, on white where it is transparent, scaled, and cropped to its middle; and its depth."""
    kind, bits = "", 0
    try:
        with Image.open(file, formats=FORMATS) as opened:
            opened.draft(None, (2 * size, 2 * size))
            image = upright(opened, file)
            if image.mode.startswith(("I", "F")):  # Pillow clips deep grey instead of scaling it.
                values = np.asarray(image)
                kind, bits = depth_of(opened, values)
                bits = max(bits, least_bits)
                scaled = values / 2.0 ** (bits - 8) if bits else np.rint(values * 255)
                image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size, size))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "it is no image that Onward reads" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {file}: {cause}. Replace or remove it.") from None
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), kind, bits


def load(files: list[Path], size: int, channels: int) -> NDArray[np.uint8]:
    """Decode everything now, so that a broken image is named before training and not hours into it."""
    if (needed := len(files) * channels * size**2) > psutil.virtual_memory().total:
        raise InputError(
            f"{len(files)} images of data.size={size} need {needed / 1e9:.0f} GB, more than there is. "
            "Lower it, or write a dataset that reads them as it goes."
        )
    pixels = np.empty((len(files), channels, size, size), np.uint8)
    depths = []
    deepest: dict[str, int] = {}
    with ThreadPoolExecutor(8) as threads:
        decoded = threads.map(lambda file: decode(file, size, channels), files)
        for index, (image, kind, bits) in enumerate(decoded):
            pixels[index] = image
            depths.append((kind, bits))
            deepest[kind] = max(bits, deepest.get(kind, 0))
        # Images of one kind share a scale, so that a dark one stays darker than the others.
        darker = {index: deepest[kind] for index, (kind, bits) in enumerate(depths) if bits < deepest[kind]}
        again = threads.map(lambda index: decode(files[index], size, channels, darker[index])[0], darker)
        for index, image in zip(darker, again, strict=True):
            pixels[index] = image
    for kind, bits in deepest.items():
        if kind:
            log.info("Deep grey images (%s): white is %d.", kind, 2**bits - 1 if bits else 1)
    return pixels


def labels_of(classes: Classes, names: list[str]) -> NDArray[np.int64]:
    return np.repeat([names.index(name) for name in classes], [len(images) for images in classes.values()])


class ImageFiles(Images):
    """Test images, whose predictions name their files."""

    leak: str | None = None  # why a new run must not be tested on them, and the cure

    def __init__(self, files: list[Path], labels: NDArray[np.int64], size: int, channels: int) -> None:
        super().__init__(load(files, size, channels), labels)
        self.files = files

    def prediction_columns(self, indices: list[int]) -> dict[str, list[str]]:
        return {"file": [str(self.files[index]) for index in indices]}


def test_images(path: object, names: list[str], size: int, channels: int) -> ImageFiles:
    """Every image at any depth. One has a label if it is in a folder that is named for a class."""
    folder = find_folder("data.test_path", path)
    found = files_below(folder)
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"data.test_path={path} has no images. Name a folder of {abridge(FORMATS)} files.")
    if skipped := [file.relative_to(folder) for file in found if file.suffix.lower() not in SUFFIXES]:
        log.warning(f"Left out of {folder}, as no images: {abridge(skipped, 3)}.", extra={"kept": True})
    tops = [unicodedata.normalize("NFC", file.relative_to(folder).parts[0]) for file in files]
    labels = np.array([names.index(top) if top in names else PADDING for top in tops])
    if 0 < (labels == PADDING).sum() < len(labels):
        unknown = dict.fromkeys(top for top in tops if top not in names)
        log.warning(
            f"In {folder}, {abridge(unknown, 3)} name no class, so they are not scored.", extra={"kept": True}
        )
    return ImageFiles(files, labels, size, channels)


def _only(names: list[str], classes: Classes, folder: Path) -> Classes:
    known = {name: files for name, files in classes.items() if name in names}
    if not known:
        raise InputError(
            f"{folder} has none of the model's classes ({abridge(names)}). Name a folder that has."
        )
    if others := [name for name in classes if name not in known]:
        log.warning("Left out of %s, as no classes of the model: %s.", folder, abridge(others, 3))
    return known


@checked("data")
def image_folder(
    path: str | None = None,
    size: Count = 32,
    channels: Count = 3,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    flip: bool = False,
    shift: Whole = 0,
    balanced: bool = False,
    test_path: str | None = None,
    class_names: list[str] | None = None,
) -> Data:
    """`class_names` are those of a trained model. They keep their order, and other classes are left out."""
    if channels not in (1, 3):
        raise InputError(f"data.channels={channels} will not do. Write 1 for grey or 3 for colour.")

    def info(names: list[str]) -> dict[str, Any]:
        return {"input_shape": [channels, size, size], "num_classes": len(names), "class_names": names}

    if class_names and test_path is not None and not Path(str(path)).expanduser().exists():
        images = test_images(test_path, class_names, size, channels)
        return Data(images, test=images, collate=collate, info=info(class_names))
    folder = find_folder("data.path", path)
    val_folder = None if val_path is None else find_folder("data.val_path", val_path)
    parts = {entry.name.lower(): entry for entry in visible(folder) if entry.is_dir()}
    # "train" is also a vehicle: it is a split only if it holds folders of its own.
    if "train" in parts and any(entry.is_dir() for entry in visible(parts["train"])):
        beside = (parts[name] for name in ("val", "valid", "validation", "test") if name in parts)
        folder = parts["train"]
        val_folder = val_folder or next(beside, None)
    validates_on_test = val_path is None and val_folder is not None and val_folder == parts.get("test")
    tested = None if test_path is None else find_folder("data.test_path", test_path)

    classes = list_classes(folder)
    names = class_names or list(classes)
    if len(names) < 2:
        raise InputError(f"{folder} has only the class {names[0]}. Name a folder of two or more.")
    classes, held_out = (classes, list_classes(val_folder)) if val_folder else hold_out(classes, val_fraction)
    if class_names:
        classes = _only(class_names, classes, folder)
        known = _only(class_names, held_out, val_folder) if val_folder else classes
        held_out = {name: held_out[name] for name in known}
    if unknown := [name for name in held_out if name not in names]:
        raise InputError(
            f"{val_folder} has classes that {folder} lacks: {abridge(unknown)}. Rename or remove them."
        )

    files = [file for images in (*classes.values(), *held_out.values()) for file in images]
    labels = labels_of(classes, names)
    pixels = load(files, size, channels)
    train = Images(pixels[: len(labels)], labels, flip, shift)
    val = Images(pixels[len(labels) :], labels_of(held_out, names)) if any(held_out.values()) else None
    order = Weighted(1 / np.bincount(train.labels)[train.labels]) if balanced else None
    test = None if test_path is None else test_images(test_path, names, size, channels)
    if test and tested and validates_on_test and parts["test"].samefile(tested):
        leak = (
            f"{path} has no val folder, so the test images would also choose the best checkpoint. "
            f"Set data.path={folder} to validate on a share of the training images."
        )
        if class_names:  # these weights are trained already
            log.warning(leak, extra={"kept": True})
        else:  # only the trainer knows whether the run has begun, and must go on
            test.leak = f"{leak} To go on as it is, name them as data.val_path too."
    return Data(train, val, test=test, collate=collate, order=order, info=info(names))
