"""`experiment=classify_text`, from a CSV to scores, predictions and a folder."""

import csv
import json
from pathlib import Path

import pytest
import torch
import transformers
from torchmetrics.functional.classification import multiclass_f1_score

from onward import InputError
from onward.job.packaging import serving
from onward.recipes.classify import MacroF1
from onward.recipes.huggingface import text_classifier
from onward.recipes.labelled_text import labelled_text
from support import assert_equal, curves, hf_jobs

CLASSES = {"good": "praise", "bad": "blame", "café": "météo, etc."}
FILLERS = [f"{one} {other}" for one in ("a", "the", "dull film") for other in ("film", "a a", "the", "dull")]
ROWS = [(f"{filler} {word}", name) for filler in FILLERS for word, name in CLASSES.items()]


def write(name, rows, header=("text", "label"), encoding="utf-8", **dialect):
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return name


def save_base(kind):
    """GPT-2's tokenizer has no padding, and gives an empty text no token."""
    model = hf_jobs.model(kind)
    model.config.pad_token_id = None if kind == "gpt2" else 0
    model.save_pretrained("base")
    hf_jobs.tokenizer(**({"eos_token": "[SEP]"} if kind == "gpt2" else {})).save_pretrained("base")


@pytest.fixture
def base():
    save_base("masked")


def read(rows=ROWS, **settings):
    return labelled_text(write("a.csv", rows), "base", **settings)


def named(data, dataset):
    return [(text, data.info["class_names"][label]) for text, label in dataset]


def test_each_class_is_held_out_and_copies_of_a_text_stay_together(base):
    data = read([*ROWS, *((text.upper(), name) for text, name in ROWS)], val_fraction=0.25)
    train, val = named(data, data.train), named(data, data.val)
    assert sorted(name for _, name in val) == sorted([*CLASSES.values()] * 6)
    assert len(train) == 54
    assert {text.lower() for text, _ in train}.isdisjoint(text.lower() for text, _ in val)


def test_a_spreadsheets_file_gives_what_a_clean_one_does(base):
    clean = read()
    rows = [*((text, f" {name} ") for text, name in ROWS), ("", "")]
    data = labelled_text(write("b.CSV", rows, ("Text", "LABEL"), "utf-8-sig", delimiter=";"), "base")
    assert (data.train.fingerprint, data.val.fingerprint) == (clean.train.fingerprint, clean.val.fingerprint)


def test_numbers_are_classes_in_their_own_order_and_may_be_given_names(base):
    rows = [(f"a {'film ' * number}", number % 11) for number in range(33)]
    Path("a.jsonl").write_text(
        "\n".join(json.dumps({"text": text, "label": label / 1}) for text, label in rows)
    )
    assert list(labelled_text("a.jsonl", "base", val_fraction=0).train) == rows
    data = read([("good", 1), ("bad", 0), ("a", "yes")], names=["no", "yes"], val_fraction=0)
    assert named(data, data.train) == [("good", "yes"), ("bad", "no"), ("a", "yes")]


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ([("a", "")], {}, "Line 38 of .*a.csv has nothing in 'label'"),
        ([("a", "Praise")], {}, "Line 38 of .* has the class 'Praise', and Line .* has 'praise'"),
        ([], {"label": "stars"}, "no field 'stars', only 'text', 'label'. Set data.label"),
        ([], {"field": "review"}, "no field 'review', .* Set data.field"),
        ([], {"label": "text"}, "36 records have 36 different values in 'text'"),
        ([], {"test_path": "odd.csv"}, "Line 2 of odd.csv has the class 'other'"),
        ([], {"names": ["praise", "blame"]}, "has the class 'météo, etc.'"),
    ],
)
def test_a_fault_in_the_labels_is_named_with_its_place(base, extra, settings, message):
    write("odd.csv", [("a", "other")])
    with pytest.raises(InputError, match=message):
        read([*ROWS, *extra], **settings)


def test_a_trained_model_takes_texts_without_labels_or_training_files(base):
    write("new.csv", [("good",), ("bad",)], ["text"])
    for path, test_path in (("new.csv", None), ("gone.csv", "new.csv"), (write("a.csv", ROWS), "new.csv")):
        data = labelled_text(path, "base", test_path=test_path, class_names=list(CLASSES.values()))
        assert list(data.test) == [("good", -100), ("bad", -100)]


def test_macro_f1_is_the_mean_over_the_classes_that_occur():
    f1 = MacroF1()
    f1.update(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]))
    f1.update(torch.tensor([1, 3, 2]), torch.tensor([1, 0, -100]))
    assert f1.compute() == pytest.approx((2 / 4 + 4 / 5 + 0) / 3)


@pytest.mark.parametrize("kind", ["masked", "gpt2"])
def test_a_texts_logits_do_not_depend_on_its_batch_and_a_long_one_is_cut(kind):
    save_base(kind)
    data = read()
    model = text_classifier(
        "base", **{key: data.info[key] for key in ("class_names", "vocab_size", "context", "pad_token_id")}
    ).eval()
    samples = [("good", 0), ("a dull film " * 400, 1), ("", 2)]
    together = model(**data.collate(samples)[0]).logits
    alone = [model(**data.collate([each])[0]).logits for each in samples]
    torch.testing.assert_close(together[:2], torch.cat(alone)[:2])
    assert together.isfinite().all()
    with pytest.raises(InputError, match=r"tokens at most, and data\.context is 5000"):
        text_classifier("base", ["a", "b"], 12, 5000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks"), [("masked", 1), pytest.param("gpt2", 2, marks=pytest.mark.exhaustive)]
)
def test_a_csv_gives_f1_predictions_and_a_folder_with_the_labels_names(project, kind, ranks):
    save_base(kind)
    write("a.csv", ROWS)
    tests = [*ROWS[:10], ("a good", "blame")]
    write("held.csv", tests)
    words = "experiment=classify_text model.name=base data.path=a.csv data.test_path=held.csv lr=0.02"
    words += f" batch_size=8 duration=60 eval.every=60 launcher.ranks={ranks} run.dir=out mlflow.live=false"
    project.onward("train", *words.split())
    texts = [text for text, _ in tests]
    write("new.csv", [[text] for text in texts], ["text"])
    Path("a.csv").unlink()
    project.onward("predict", "out", "rows.jsonl", "data.test_path=new.csv")
    project.onward("export", "out", "tuned")
    assert "is a classifier" in project.onward("sample", "out", code=2).err

    answers = transformers.pipeline("text-classification", "tuned", device="cpu")(texts, batch_size=3)
    names = [each["label"] for each in answers]
    assert len(set(names)) > 1
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert [(row["text"], row["name"]) for row in rows] == list(zip(texts, names, strict=True))
    scores = [each["score"] for each in answers]
    assert [max(row["probabilities"]) for row in rows] == pytest.approx(scores, 1e-4)
    number = list(CLASSES.values()).index
    guesses, labels = torch.tensor([[number(each) for each in names], [number(name) for _, name in tests]])
    assert curves("out")["test/f1"][60] == pytest.approx(multiclass_f1_score(guesses, labels, 3).item())
    (checkpoint,) = Path("out/checkpoints").glob("step_*60")
    assert serving.Model(checkpoint).predict(texts) == names


def test_a_head_of_another_size_is_replaced_but_a_body_that_does_not_fit_is_refused():
    save_base("sequence")
    model = text_classifier("base", ["no", "yes"], 12, 8)
    assert model.classifier.out_features == 2
    assert_equal(dict(model.bert.state_dict()), dict(hf_jobs.model("sequence").bert.state_dict()))
    model.config.num_hidden_layers = 2
    model.config.save_pretrained("base")
    with pytest.raises(InputError, match=r"no fitting weights for bert\.encoder\.layer\.1"):
        text_classifier("base", ["no", "yes"], 12, 8)
