"""YAML as editors save it."""

import pytest

from onward import InputError
from onward.config import yaml_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_yaml_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = ["lr: 1e-3", "time: 12:00", "n: 10_000", "day: 2026-01-01", "id: 010", "name: thé", "text: '1e3'"]
    (tmp_path / "a.yaml").write_bytes(newline.join(lines).encode(encoding))
    expected = {
        "lr": 1e-3,
        "time": "12:00",
        "n": 10_000,
        "day": "2026-01-01",
        "id": "010",
        "name": "thé",
        "text": "1e3",
    }
    assert yaml_files.load(tmp_path / "a.yaml") == expected == yaml_files.parse(yaml_files.dump(expected), "")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("name: thé".encode("cp1252"), "UTF-8"),
        ("name: tea".encode("utf-16-le"), "UTF-8"),
        (b"a: 1\na: 2", "line 2: a is set twice"),
        (b"a:\n\tb: 1", "line 2"),
        ("lr:\xa01e-3\nseed: 1".encode(), "no-break spaces"),
        (b"lr:1e-3", "space after"),
        (b"a: " + b"[" * 40 + b"]" * 40, "nests deeper"),
        (b"a: " + b"[" * 100_000, "nest"),
        (b"a: &a [*a]", "nests deeper"),
        (
            b"a0: &a0 [1,1]\n"
            + b"".join(b"a%d: &a%d [*a%d,*a%d]\n" % (n + 1, n + 1, n, n) for n in range(30)),
            "20,000",
        ),
        (b"#" * 2**21, "1 MB"),
    ],
    ids=range(11),
)
def test_bad_yaml_is_refused(tmp_path, content, words):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InputError, match=words):
        yaml_files.load(tmp_path / "a.yaml")


def test_merges_that_nest_too_deep_are_refused_in_a_short_text_too():
    with pytest.raises(InputError, match="nests deeper"):
        yaml_files.parse("a: " + "{<<: " * 650 + "{}" + "}" * 650, "a.yaml")
