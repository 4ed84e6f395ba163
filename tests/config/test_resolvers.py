"""Resolvers are worked out once, at launch, and a config that multiplies is refused before it does."""

import itertools
import time
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from onward.config import resolvers
from onward.config.composing import Composer
from onward.errors import InputError


def compose(*words):
    composer = Composer()
    return composer.compose(composer.parse(words)).config


def experiment(*lines):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/it.yaml").write_text("\n  ".join(["vars:", *lines]))
    return "experiment=it"


@pytest.fixture
def ticks(monkeypatch):
    """`${tick:}` gives another number at each call, and `${odd:}` a text that needs quotes."""
    monkeypatch.setenv("PLACE", "here")
    counter = itertools.count()
    OmegaConf.register_new_resolver("tick", lambda: next(counter))
    OmegaConf.register_new_resolver("odd", lambda: "it's ${a}, \\ é")
    OmegaConf.register_new_resolver("both", lambda *given: list(given))
    yield
    for name in ("tick", "odd", "both"):
        OmegaConf.clear_resolver(name)


def test_all_runs_of_a_command_see_one_moment():
    words = ["run.root=out/${now:%H-%M-%S-%f}", "vars.same=out/${date:%H-%M-%S-%f}"]
    first, second = compose(*words), compose(*words)
    assert first["run"]["root"] == second["run"]["root"] == second["vars"]["same"]


def test_a_resolver_beside_the_environment_is_worked_out_at_launch(ticks, monkeypatch):
    config = compose(
        experiment(
            "a: ${oc.env:PLACE}/${now:%Y}/${tick:}",
            "b: ${oc.env:UNSET,under/${tick:}}",
            "c: ${both:${oc.env:PLACE},${tick:},${odd:},${both:1,null}}",
            "d: ${oc.env:PLACE} ${odd:}",
        )
    )
    OmegaConf.clear_resolver("tick")
    OmegaConf.clear_resolver("odd")
    monkeypatch.setenv("PLACE", "there")
    found = resolvers.resolve(config, "vars")
    assert "now:" not in config["vars"]["a"]
    assert found["a"].startswith(f"there/{time.localtime().tm_year}/") and found["b"].startswith("under/")
    assert found["c"] == ["there", int(found["c"][1]), "it's ${a}, \\ é", [1, None]]
    assert found["d"] == "there it's ${a}, \\ é"


def test_what_refers_to_a_resolvers_value_gets_that_value(ticks):
    found = compose(experiment("before: ${.a}", "a: ${tick:}", "after: ${vars.a}"))["vars"]
    assert found == {"before": 0, "a": 0, "after": 0}


def levels(line, item, first="a0: &a0 {x: 1}"):
    """Each of nine holds the one below nine times. The top one comes first, unless it needs an anchor."""
    lines = [line.format(n=n, items=",".join([item.format(below=f"a{n - 1}")] * 9)) for n in range(1, 10)]
    return [first, *(lines if "*" in item else reversed(lines))]


@pytest.mark.parametrize(
    "lines",
    [
        levels("a{n}: [{items}]", "'${{vars.{below}}}'"),
        levels("a{n}: '{items}'", "${{.{below}}}", "a0: ''"),
        levels("a{n}: [{items}]", "'${{oc.select:vars.{below},0}}'"),
        ["own: vars", *levels("a{n}: [{items}]", "'${{${{vars.own}}.{below}}}'")],
        levels("a{n}: &a{n} {{<<: [{items}]}}", "*{below}"),
        ["a: &a " + "x" * 500_000, "b: [" + ",".join(["*a"] * 5000) + "]"],
        ["a: " + "x" * 500_000, "b: '" + "${.a}" * 5000 + "'"],
    ],
    ids=["lists", "texts", "select", "nested", "merges", "aliases", "long text"],
)
def test_a_config_that_multiplies_is_refused(lines):
    with pytest.raises(InputError, match="the limit"):
        compose(experiment(*lines))


@pytest.mark.parametrize("values", ["range(0,1000000000)", "range(0,1,1e-12)", "range(0,1.5,0)"])
def test_so_is_a_huge_range_that_is_shuffled(values):
    with pytest.raises(InputError, match="the limit"):
        Composer().reader.grid([f"seed=shuffle({values})"])


def test_variables_that_hydra_would_set_are_refused(project):
    assert "without FAST" in project.train("run", "+hydra.job.env_set.FAST=1", code=2).err
