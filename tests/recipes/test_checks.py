"""A recipe's arguments may be written in every way that a setting may."""

import pytest
import torch
from PIL import Image

from onward import InputError
from onward.recipes.classifiers import MLP
from onward.recipes.gpt import GPT
from onward.recipes.image_folder import image_folder
from onward.recipes.text import text


def weights(model, **arguments):
    torch.manual_seed(0)
    return {name: value.tolist() for name, value in model(**arguments).state_dict().items()}


def test_a_model_is_the_same_from_text_as_from_values():
    plain = weights(GPT, vocab_size=1000, width=8, layers=1, rotary=False, tied=False, bias=True)
    assert weights(GPT, vocab_size="1k", width="8", layers=1.0, rotary="no", tied="off", bias="yes") == plain


def test_one_size_given_as_text_is_not_read_digit_by_digit():
    model = MLP(input_shape="12", num_classes=2, hidden="34")
    assert [tuple(layer.weight.shape) for layer in model.layers] == [(34, 12)]


def test_data_is_the_same_from_text_as_from_values(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 199 + "a\n")
    assert len(text(tmp_path / "a.txt", val_fraction="0.25").val.tokens) == 100
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "pets" / name / "1.png")
    assert image_folder(tmp_path / "pets", size="4", channels="1").train.pixels.shape == (2, 1, 4, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": 0}, "model.layers=0 must be at least 1"),
        ({"layers": True}, "model.layers=True must be a whole number"),
        ({"layers": None}, "model.layers cannot be null"),
        ({"dropout": 1}, "model.dropout=1 must be less than 1"),
        ({"init_std": float("nan")}, "model.init_std=nan must be a number"),
    ],
)
def test_a_bad_argument_is_refused_in_the_words_of_a_bad_setting(arguments, message):
    with pytest.raises(InputError, match=message):
        GPT(vocab_size=10, **arguments)
