"""Overrides that are typed in another folder than the run was launched from."""

from pathlib import Path

import pytest

from onward.config.relative_paths import rebased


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
