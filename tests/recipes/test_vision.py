import gzip
import math
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from onward import InputError
from onward.recipes.classifiers import CNN, MLP
from onward.recipes.classify import Classify
from onward.recipes.idx import idx
from onward.recipes.image_folder import Images, image_folder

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


def test_augmentation_flips_and_shifts_each_image_on_its_own():
    pixels = np.zeros((1, 2, 5, 8), np.uint8)
    pixels[0, :, 2, 1] = 255
    torch.manual_seed(0)
    images, _ = Images(pixels, np.zeros(1), flip=True, shift=1).__getitems__([0] * 300)
    assert images.sum((2, 3)).eq(1).all()
    assert torch.equal(images[:, 0], images[:, 1])
    places = {(row, column) for _, row, column in images[:, 0].nonzero().tolist()}
    assert places == {(row, column) for row in (1, 2, 3) for column in (0, 1, 2, 5, 6, 7)}


def save(file, mode="RGB", size=(8, 8), colour=0, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(file, **options)


def test_images_of_any_size_and_mode_come_out_alike(tmp_path):
    save(tmp_path / "grey/a.PNG", "L", (30, 9), 100)
    save(tmp_path / "grey/b.JPG", "RGB", (90, 200), (100, 100, 100))
    save(tmp_path / "grey/c.png", "I;16", (3, 3), 100 * 257)
    save(tmp_path / "grey/d.gif", "P", (8, 8), (100, 100, 100))
    save(tmp_path / "grey/older/e.tiff", "CMYK", (8, 8), (155, 155, 155, 0))
    save(tmp_path / "white é/a.png", "RGBA", (8, 8), (0, 0, 0, 0))
    save(tmp_path / "white é/b.bmp", "1", (8, 8), 1)
    save(tmp_path / ".ipynb_checkpoints/a.png")
    for stray in ("grey/._a.PNG", "grey/Thumbs.db", "grey/notes.txt", ".DS_Store"):
        (tmp_path / stray).write_bytes(b"junk")
    data = image_folder(tmp_path, size=4, val_fraction=0)
    assert data.info == {"input_shape": [3, 4, 4], "num_classes": 2, "class_names": ["grey", "white é"]}
    assert (len(data.train), data.val) == (7, None)
    for image, label in data.train:
        torch.testing.assert_close(
            image * 255, torch.full((3, 4, 4), [100.0, 255.0][label]), atol=1.01, rtol=0
        )


def test_a_photo_is_turned_upright(tmp_path):
    save(tmp_path / "b/a.png")
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise.
    Image.fromarray(np.array([[255, 0], [0, 0]], np.uint8)).save(tmp_path / "a/a.png", exif=exif)
    assert image_folder(tmp_path, size=2, channels=1).train[0][0].tolist() == [[[0, 1], [0, 0]]]


@pytest.mark.parametrize("length", [0, 60])
def test_a_broken_image_is_named_at_the_start(tmp_path, length):
    save(tmp_path / "cat/a.png")
    save(broken := tmp_path / "dog/torn.png", size=(300, 300))
    broken.write_bytes(broken.read_bytes()[:length])
    with pytest.raises(InputError, match=r"dog/torn\.png"):
        image_folder(tmp_path)


def test_each_class_is_split_and_can_be_balanced(tmp_path):
    for index in range(50):
        save(tmp_path / ("boat" if index < 40 else "train") / f"{index}.png", "L", colour=index)
    data = image_folder(tmp_path, size=1, channels=1, val_fraction=0.2, balanced=True)
    assert np.bincount(data.val.labels).tolist() == [8, 2]
    assert sorted([*data.train.pixels.flat, *data.val.pixels.flat]) == list(range(50))
    drawn = torch.cat([data.order(0, torch.Generator().manual_seed(seed)) for seed in range(50)])
    assert data.train.labels[drawn].mean() == pytest.approx(0.5, abs=0.04)


def test_a_validation_folder_shares_the_training_classes(tmp_path):
    for name in ("train/cat", "train/dog", "Val/dog"):
        save(tmp_path / name / "a.png")
    assert image_folder(tmp_path).val.labels.tolist() == [1]
    save(tmp_path / "Val/emu/a.png")
    with pytest.raises(InputError, match="lacks: emu"):
        image_folder(tmp_path)
    with pytest.raises(InputError, match="one for each class"):
        image_folder(tmp_path / "train/cat")


def test_accuracy_is_a_count_and_labels_are_smoothed_only_in_training():
    batch = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0, 1])
    loss = Classify(0.5)(nn.Identity().eval(), batch)
    assert (loss.total.item(), loss.count, loss.metrics) == (
        pytest.approx(-math.log(0.32)),
        2,
        {"accuracy": 1},
    )
    smoothed = -0.75 * math.log(0.32) - 0.25 * math.log(0.12)
    assert Classify(0.5)(nn.Identity(), batch).total.item() == pytest.approx(smoothed)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MLP([1, 5, 5], 3), r"shape \[3, 7, 9\], but model.input_shape is \[1, 5, 5\]"),
        (CNN([1, 7, 9], 3), "model.input_shape"),
        (CNN([3, 7, 9], 2), "labels from 0 to 2, but the model has 2 classes"),
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), "784 features"),
        (nn.Conv2d(1, 3, 3), "1 channels"),
        (nn.Identity(), "logits of shape"),
    ],
)
def test_a_model_that_does_not_fit_the_images_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        Classify()(model, (torch.rand(2, 3, 7, 9), torch.tensor([0, 2])))


def test_a_fault_inside_the_model_keeps_its_own_error():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(6, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Classify()(model, (torch.rand(2, 4), torch.tensor([0, 2])))


def twelve_bit_tiff(file, level):
    """Pillow reads these, but does not write them. 2 by 2 pixels."""
    tags = {256: 2, 257: 2, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 2, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    pixels = (level << 12 | level).to_bytes(3, "big") * 2
    file.write_bytes(b"II*\0" + struct.pack("<I", 14) + pixels + struct.pack("<H", 9) + entries + bytes(4))


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        (".tif", None, 4095),
        (".tif", np.uint16, 4095),
        (".png", np.uint16, 1023),
        (".png", np.uint16, 65535),
        (".tif", np.int32, 2**24 - 1),
        (".tif", np.float32, 1),
        (".tif", np.float32, 255),
    ],
)
def test_deep_grey_images_keep_their_brightness(tmp_path, suffix, dtype, white):
    for name, level in {"train/a": 0.9, "train/b": 0.5, "val/a": 0.1}.items():
        (tmp_path / name).mkdir(parents=True)
        file = tmp_path / name / f"0{suffix}"
        if dtype is None:
            twelve_bit_tiff(file, int(level * white))
        else:
            Image.fromarray(np.full((2, 2), level * white).astype(dtype)).save(file)
    data = image_folder(tmp_path, size=2, channels=1)
    found = [image.mean().item() for image, _ in (data.train[0], data.train[1], data.val[0])]
    assert found == pytest.approx([0.9, 0.5, 0.1], abs=0.01)


def test_a_grey_image_with_negative_values_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.array([[-1000, 3000]], np.int32)).save(tmp_path / name / "scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif: it has negative"):
        image_folder(tmp_path)


def test_images_that_validate_are_no_test_set_for_a_new_run(tmp_path, caplog):
    for name in ("train/cat", "train/dog", "test/cat", "test/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name / "1.png")
    tested = tmp_path / "test"
    with pytest.raises(InputError, match="would also choose the best checkpoint"):
        image_folder(tmp_path, test_path=tested)
    assert len(image_folder(tmp_path, val_path=tested, test_path=tested).test) == 2
    assert not caplog.text
    assert len(image_folder(tmp_path, test_path=tested, class_names=["cat", "dog"]).test) == 2
    assert len(image_folder(tmp_path, test_path=tested, as_before=True).test) == 2
    assert caplog.text.count("would also choose") == 2
