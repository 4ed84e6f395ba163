"""`key=value` words: how they are read, multiplied into a grid, and applied."""

from pathlib import Path

import pytest

from onward.config.overrides import OverrideParser, apply_overrides, rebased
from onward.config.resolvers import quoted
from onward.errors import InputError


@pytest.fixture
def parser():
    return OverrideParser(None)


def applied(parser, config, *words):
    apply_overrides(config, [parser.parse(word) for word in words], ["model"])
    return config


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("lr=1e-3", 0.001),
        ("a=null", None),
        ("a=", ""),
        ("a={b:[1,2]}", {"b": [1, 2]}),
        ("a=~/thé (1).txt", "~/thé (1).txt"),
        ("a=[layers.[0-3].*,x]", ["layers.[0-3].*", "x"]),
        ("run.name=1.10", "1.10"),
        ("data.val_path=2024_01", "2024_01"),
        ("data.path=null", None),
    ],
)
def test_a_value_is_read_as_it_was_meant(parser, word, value):
    assert repr(parser.parse(word).value()) == repr(value)


@pytest.mark.parametrize("text", ["it's", "a\\'b", "ends in \\", "\\\\", '"', "a,b", " "])
def test_quoted_text_reads_back_the_same(parser, text):
    assert parser.parse(f"a={quoted(text)}").value() == text


def test_a_comma_in_a_path_that_exists_is_no_sweep(parser, tmp_path):
    (tmp_path / "a,b").touch()
    assert parser.parse("data.path=a,b", True).value() == "a,b"
    assert parser.parse("data.path=a,c", True).is_sweep_override()


def test_a_grid_has_every_combination_and_a_later_word_replaces_an_earlier(parser):
    grid = parser.grid(["a=1,2", "b=7,8,9", "c=x", "b=range(2)"])
    assert [[each.value() for each in row] for row in grid] == [
        [1, 0, "x"],
        [1, 1, "x"],
        [2, 0, "x"],
        [2, 1, "x"],
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a=range(0)"], "no runs"),
        (["a=range(10001)"], "limit of 10,000"),
        (["a=range(101)", "b=range(100)"], "limit of 10,000"),
        (["a=interval(0,1)"], "is continuous"),
        (["a=" + "[" * 33 + "]" * 33], "nesting"),
        (["a = 1"], "key=value"),
    ],
)
def test_a_grid_that_cannot_be_run_is_refused(parser, words, message):
    with pytest.raises(InputError, match=message):
        parser.grid(words)


def test_words_add_merge_index_and_delete(parser):
    config = {"a": {"b": 1}, "betas": [0.9, 0.99], "gone": 1}
    words = ["a={c:2}", "betas.1=0.5", "~gone", "new.key=3"]
    assert applied(parser, config, *words) == {"a": {"b": 1, "c": 2}, "betas": [0.9, 0.5], "new": {"key": 3}}


@pytest.mark.parametrize(("target", "kept"), [("Old", {"width": 8}), ("New", {})])
def test_only_another_target_drops_the_earlier_arguments(parser, target, kept):
    config = {"model": {"_target_": "Old", "width": 8}}
    applied(parser, config, "model.depth=2", f"model._target_={target}")
    assert config["model"] == {"_target_": target, "depth": 2, **kept}


@pytest.mark.parametrize(
    ("word", "message"), [("~absent", "nothing to delete"), ("lr.x=1", "has no x"), ("betas.2=1", "has no 2")]
)
def test_a_word_that_fits_nowhere_is_refused(parser, word, message):
    with pytest.raises(InputError, match=message):
        applied(parser, {"lr": 0.1, "betas": [0.9, 0.99]}, word)


def test_swept_dicts_under_one_key_are_axes_of_their_own(parser):
    def swept(*words):
        configs = [{} for _ in parser.grid(words)]
        for config, overrides in zip(configs, parser.grid(words), strict=True):
            apply_overrides(config, overrides, [])
        return [config["a"] for config in configs]

    assert swept("a={x:1},{x:2}", "a={y:3},{y:4}") == [{"x": x, "y": y} for x in (1, 2) for y in (3, 4)]
    assert swept("a={x:1},{x:2}", "a={y:3}") == [{"x": 1, "y": 3}, {"x": 2, "y": 3}]
    assert swept("a={x:1},{x:2}", "a={x:3}") == [{"x": 3}]
    assert swept("a={x:1},{x:2}", "a=null") == [None]


def test_a_comma_in_a_nested_interpolation_does_not_sweep(parser):
    first, second = "${times:${a},2}", "${times:${a},3}"
    assert [each.value() for (each,) in parser.grid([f"b={first}"])] == [first]
    assert [each.value() for (each,) in parser.grid([f"b={first},{second}"])] == [first, second]


@pytest.fixture
def elsewhere(tmp_path):
    for name in ("typed/debug", "typed/a.txt", "typed/0.5", "typed/both", "both", "old"):
        Path(name).mkdir(parents=True)
    return tmp_path / "typed"


@pytest.mark.parametrize(
    "word",
    [
        "launcher.partition=debug",
        "run.name=debug",
        "mlflow.experiment=a.txt",
        "data=debug",
        "data.split=debug",
        "data.share=0.5",
        "data.path=absent",
        "data.splits=[debug,both]",
    ],
)
def test_a_name_stays_a_name(elsewhere, word):
    assert rebased(word, elsewhere, {"data": {"split": "train"}}) == word


@pytest.mark.parametrize(
    "word",
    ["init.path=debug", "data.val_path=both", "+data.root=debug", "data.table=a.txt", "data.corpus=debug"],
)
def test_a_path_means_what_it_meant_where_it_was_typed(elsewhere, word):
    assert rebased(word, elsewhere, {"data": {"corpus": "old"}}) == word.replace("=", f"={elsewhere}/")


def test_the_paths_in_a_list_are_rebased(elsewhere):
    assert rebased("data.path=[a.txt,old]", elsewhere, {}) == f"data.path=['{elsewhere}/a.txt','old']"
