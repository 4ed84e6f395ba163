"""Values as people type them."""

import pytest

from onward import InputError
from onward.config import fields, trees
from onward.config.schema import Settings
from onward.config.spans import Span, parse_span


@pytest.mark.parametrize(
    ("typed", "amount", "unit"),
    [
        (500, 500, "updates"),
        (1e4, 10_000, "updates"),
        ("10_000", 10_000, "updates"),
        ("1.1k", 1100, "updates"),
        ("3 Epochs", 3, "epochs"),
        (".25ep", 0.25, "epochs"),
        ("10k samples", 10_000, "samples"),
        ("2e6tokens", 2e6, "tokens"),
        ("3B tokens", 3e9, "tokens"),
        ("10min", 600, "seconds"),
        ("2H", 7200, "seconds"),
        ("5 %", 5, "percent"),
    ],
)
def test_a_span_is_read_as_meant(typed, amount, unit):
    assert parse_span(typed) == Span(amount, unit) == parse_span(str(Span(amount, unit)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"duration": "10m"}, "10min"),
        ({"duration": "10ms"}, "not a span"),
        ({"duration": 2.5}, "whole number"),
        ({"duration": True}, "not a span"),
        ({"duration": "1e999"}, "finite"),
        ({"duration": "5%"}, "itself"),
        ({"duration": None}, "cannot be null"),
        ({"batch_sise": 3}, "Did you mean batch_size"),
        ({"log": {"evry": 3}}, "Did you mean log.every"),
        ({"log": 3}, "section"),
        ({"checkpoint": {"every": [10, 0]}}, "greater than 0"),
        ({"batch_size": 1.5}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"lr": "nan"}, "a number"),
        ({"lr": -1}, "at least 0"),
        ({"compile": "maybe"}, "true or false"),
        ({"precision": "bf61"}, "Did you mean bf16"),
        ({"components": {"head": {"lr": 1}}}, "no match"),
        ({"components": {"a/b": {"match": "*"}}}, "cannot name"),
        *[
            ({"run": {"name": name}}, "inside run.root")
            for name in ("../up", "/tmp/x", "", "a\nb", "a" * 300)
        ],
    ],
)
def test_a_bad_setting_is_refused_with_its_cure(settings, words):
    with pytest.raises(InputError, match=words):
        fields.fill(Settings, settings)


def test_numbers_may_be_written_in_any_usual_way():
    settings = fields.fill(Settings, {"lr": "3e-4", "batch_size": "1k", "seed": "10_000", "workers": 2.0})
    assert (settings.lr, settings.batch_size, settings.seed, settings.workers) == (3e-4, 1000, 10_000, 2)


def test_a_diff_reaches_nested_keys_and_list_items():
    old = {"a": {"betas": [0.9, 0.99], "gone": 1}, "duration": "10k", "lr": 1}
    new = {"a": {"betas": [0.9, 0.95, 3]}, "duration": 10_000, "lr": 1.0}
    absent = trees.ABSENT
    assert trees.diff(old, new) == {
        "a.betas[1]": (0.99, 0.95),
        "a.gone": (1, absent),
        "a.betas[2]": (absent, 3),
    }
