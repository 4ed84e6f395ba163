import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from onward import InputError, Trainer
from onward.errors import Objections
from onward.recipes.classifiers import MLP
from onward.recipes.classify import Classify
from onward.recipes.image_folder import Images, decode, image_folder
from onward.run.directory import Run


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


def test_images_that_validate_are_no_test_set_for_a_new_run(project, tmp_path, caplog, monkeypatch):
    for name in ("train/cat", "train/dog", "test/cat", "test/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name / "1.png")
    tested = tmp_path / "test"

    def fit(duration, **named):
        data = image_folder(tmp_path, size=4, test_path=tested, **named)
        settings = {"duration": duration, "run": {"dir": "run"}, "mlflow": {"live": False}}
        return Trainer(MLP(data.info["input_shape"], 2), data, Classify(), **settings).fit()

    with pytest.raises(InputError, match="would also choose the best checkpoint"):
        fit(1)
    caplog.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Objections, "state_dict", lambda _: {"strict": False})  # as for an older run
        fit(1, val_path=tested)
    assert "would also choose" not in caplog.text
    assert fit(2).step == 2
    assert "would also choose" in Run("run").read().warnings[-1]
    caplog.clear()
    assert len(image_folder(tmp_path, test_path=tested, class_names=["cat", "dog"]).test) == 2
    assert caplog.text.count("would also choose") == 1


PHOTO = np.random.RandomState(0).randint(0, 256, (8, 8, 3), np.uint8)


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
    Image.fromarray(PHOTO).save(tmp_path / f"plain.{suffix}", exif=exif(turn))
    Image.fromarray(PHOTO).save(tmp_path / f"odd.{suffix}", exif=exif(turn, *odd))
    with Image.open(tmp_path / f"plain.{suffix}") as plain:
        np.testing.assert_array_equal(read(tmp_path / f"odd.{suffix}"), ImageOps.exif_transpose(plain))


@pytest.mark.parametrize("block", [b"Exif\0\0nonsense", b"Exif\0\0II*\0", exif((274, 2, 2, b"x"))])
def test_an_orientation_that_cannot_be_read_leaves_the_pixels_as_they_are(tmp_path, block):
    Image.fromarray(PHOTO).save(tmp_path / "photo.png", exif=block)
    np.testing.assert_array_equal(read(tmp_path / "photo.png"), PHOTO)
