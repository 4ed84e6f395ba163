import importlib.metadata
import json
import platform
import sys

import torch
from packaging.utils import canonicalize_name

from onward.run import environment
from onward.run.directory import Run
from support.training import fit, pause_at, paused


def install(folder, *names):
    for name in names:
        (folder / name).mkdir(parents=True)


def test_the_packages_are_those_that_python_finds():
    found = environment.packages()
    for name in ("numpy", "hydra-core", "PyYAML", "typing_extensions", "pytest"):
        assert found[canonicalize_name(name)] == importlib.metadata.version(name)


def test_the_first_on_the_path_counts_and_no_source_is_kept(tmp_path, monkeypatch):
    install(tmp_path / "first", "My.Lib-2.0+cpu.dist-info", "old_one-0.3-py3.10.egg-info", "mine.egg-info")
    install(tmp_path / "second", "my_lib-1.0.dist-info", "my_lib")
    install(tmp_path / "setuptools/_vendor", "wheel-0.45.dist-info")
    (tmp_path / "first/My.Lib-2.0+cpu.dist-info/direct_url.json").write_text(
        '{"url": "https://me:token@host/lib"}'
    )
    folders = ["first", "missing", "second", "setuptools/_vendor"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / each) for each in folders])
        found = environment.packages()
    assert found == {"my-lib": "2.0+cpu", "old-one": "0.3"}


def test_each_attempt_is_recorded_and_a_resume_says_what_has_changed(tmp_path, monkeypatch):
    install(tmp_path / "site", "kept-1.0.dist-info", "raised-1.0.dist-info", "gone-3.dist-info")
    monkeypatch.syspath_prepend(tmp_path / "site")
    run = Run("run")
    for _ in range(2):
        with paused():
            fit("run", hooks=[pause_at(2, 4)])
    assert "environment" not in run.log_file().read_text()
    (tmp_path / "site/raised-1.0.dist-info").rename(tmp_path / "site/raised-1.1.dist-info")
    (tmp_path / "site/gone-3.dist-info").rmdir()
    fit("run", hooks=[pause_at(2, 4)])

    first, second = json.loads((run.path / "environment.json").read_text())
    assert (first["attempts"], second["attempts"]) == ([0, 1], [2])
    assert (first["python"], first["packages"]["torch"]) == (platform.python_version(), torch.__version__)
    assert first["hardware"].items() >= {"device": "cpu", "ranks": 1, "threads": 1}.items()
    lines = ["packages.gone: 3 -> <absent>", "packages.raised: 1.0 -> 1.1"]
    assert environment.differences(*environment.read(run)) == lines
    assert (
        "\n  ".join(["The environment has changed since the last attempt:", *lines])
        in run.log_file().read_text()
    )


def test_a_damaged_file_is_begun_anew(run, logged_warnings):
    for damage in ("", "{", "[1]", "[{}]", '{"a": 1}', "\0\0"):
        (run.path / "environment.json").write_text(damage)
        assert environment.add(run, 3, {}, {}) == []
        assert [each["attempts"] for each in environment.read(run)] == [[3]]
    assert len(logged_warnings) == 6
