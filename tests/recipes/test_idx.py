import gzip
import struct

import numpy as np
import pytest
import torch

from onward import InputError
from onward.recipes.idx import idx

PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 4), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2], np.uint8)


def write_idx(folder, rename=str, pack=bytes):
    for part in ("train", "t10k"):
        for kind, array in {"images-idx3": PIXELS, "labels-idx1": LABELS}.items():
            file = folder / rename(f"{part}-{kind}-ubyte")
            file.parent.mkdir(parents=True, exist_ok=True)
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            file.write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.GZ".format, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        ("FashionMNIST/raw/{}".format, bytes),
    ],
)
def test_idx_files_read_the_same_however_they_were_unpacked(tmp_path, rename, pack):
    write_idx(tmp_path, rename, pack)
    data = idx(tmp_path)
    assert data.info == {"input_shape": [1, 5, 4], "num_classes": 3}
    images, labels = data.collate(data.val.__getitems__(range(6)))
    assert torch.equal(images[:, 0], torch.tensor(PIXELS) / 255)
    assert labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "pack", [lambda raw: raw[:-1], lambda raw: gzip.compress(raw)[:-9], lambda _: b"<html>"]
)
def test_a_broken_download_is_named(tmp_path, pack):
    with pytest.raises(InputError, match="has no train-images-idx3-ubyte"):
        idx(tmp_path)
    write_idx(tmp_path, pack=pack)
    with pytest.raises(InputError, match="train-images-idx3-ubyte is cut short"):
        idx(tmp_path)


def test_two_sets_in_one_folder_are_refused(tmp_path):
    write_idx(tmp_path / "digits")
    write_idx(tmp_path / "fashion")
    with pytest.raises(InputError, match="several sets"):
        idx(tmp_path)
