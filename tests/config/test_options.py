"""Options by name."""

import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from onward import InputError
from onward.config import options


def test_plain_options_need_no_hydra():
    script = (
        "import sys; from onward.config import options, targets; "
        "targets.build({'betas': options.expand('optimizer', 'adamw', None, 'optimizer')['betas']}, 'optimizer'); "
        "print({'hydra', 'omegaconf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "conf" / "optimizer"
    folder.mkdir(parents=True)
    (folder / "first.yaml").write_text("_target_: a.A\neps: 1\nrest: {a: 1, b: 1}\n")
    (folder / "second.yaml").write_text("eps: 2\nmomentum: 2\nrest: {b: 2}\n")
    return folder


@pytest.mark.parametrize("own", ["eps: 3\nrest: {c: 3}", "_target_: b.B"])
@pytest.mark.parametrize("defaults", ["[first]", "[first, second, _self_]", "[_self_, second, first]"])
def test_a_defaults_list_gives_what_hydra_composes(folder, defaults, own):
    (folder / "mine.yaml").write_text(f"defaults: {defaults}\n{own}\n")
    GlobalHydra.instance().clear()
    with initialize_config_dir(str(folder.parent), version_base="1.3"):
        expected = OmegaConf.to_container(compose(overrides=["+optimizer=mine"]).optimizer)
    assert options.expand("optimizer", "mine", "adamw", "optimizer") == expected


def test_a_defaults_list_leaves_a_scripts_own_hydra_alone(folder):
    (folder / "mine.yaml").write_text("defaults: [first, {/optimizer@rest: second}]\n")
    GlobalHydra.instance().clear()
    with initialize_config_dir(str(folder.parent), version_base="1.3"):
        own = GlobalHydra.instance().hydra
        assert options.expand("optimizer", "mine", "adamw", "optimizer")["rest"]["momentum"] == 2
        assert GlobalHydra.instance().hydra is own


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ("[frist]", "Did you mean first"),
        ("first", "must be a list"),
        ("[other]", "each other"),
    ],
)
def test_a_defaults_list_that_cannot_be_followed_is_refused(folder, defaults, message):
    (folder / "mine.yaml").write_text(f"defaults: {defaults}\n")
    (folder / "other.yaml").write_text("defaults: [mine]\n")
    with pytest.raises(InputError, match=message):
        options.expand("optimizer", "mine", "adamw", "optimizer")
