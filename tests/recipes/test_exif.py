import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from onward.recipes.image_folder import decode

PIXELS = np.random.RandomState(0).randint(0, 256, (8, 8, 3), np.uint8)


def exif(*tags):
    entries = b"".join(struct.pack("<HHI4s", *each) for each in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def read(path):
    return decode(path, 8, 3)[0].transpose(1, 2, 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright_whatever_its_other_tags_hold(tmp_path, suffix, orientation):
    turn = (274, 3, 1, struct.pack("<I", orientation))
    odd = [] if suffix == "tif" else [(282, 2, 3, b"72"), (34665, 4, 1, struct.pack("<I", 9999))]
    Image.fromarray(PIXELS).save(tmp_path / f"plain.{suffix}", exif=exif(turn))
    Image.fromarray(PIXELS).save(tmp_path / f"odd.{suffix}", exif=exif(turn, *odd))
    with Image.open(tmp_path / f"plain.{suffix}") as plain:
        np.testing.assert_array_equal(read(tmp_path / f"odd.{suffix}"), ImageOps.exif_transpose(plain))


@pytest.mark.parametrize("block", [b"Exif\0\0nonsense", b"Exif\0\0II*\0", exif((274, 2, 2, b"x"))])
def test_an_orientation_that_cannot_be_read_leaves_the_pixels_as_they_are(tmp_path, block):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png", exif=block)
    np.testing.assert_array_equal(read(tmp_path / "photo.png"), PIXELS)
