"""From groups, presets and overrides to the config that a run stores."""

import os
import sys
from datetime import date

import pytest
import yaml

from onward.config.composing import Composer
from onward.errors import InputError
from support import record


def compose(*words):
    composer = Composer()
    return composer.compose(composer.parse(words))


def change(stored, *words):
    composer = Composer()
    return composer.change(stored, composer.parse(words)).config


def test_an_override_beats_a_preset_which_beats_the_defaults(project):
    config = compose("batch_size=2", "experiment=tiny").config
    assert (config["batch_size"], config["lr"], config["clip_norm"]) == (2, 0.01, 1.0)
    assert config["run"]["name"] == "tiny"


def test_one_composition_leaves_no_trace_in_the_next():
    composer = Composer()
    composer.compose(composer.parse(["optimizer.betas.0=0.5", "vars.a=1"]))
    assert composer.compose([]) == compose()


def test_a_reference_is_stored_resolved_and_follows_a_later_change():
    stored = compose("lr=0.5", "vars.same=${lr}", "vars.text=at ${lr}")
    assert stored.config["vars"] == {"same": 0.5, "text": "at 0.5"}
    assert change(stored, "lr=0.25")["vars"] == {"same": 0.25, "text": "at 0.5"}


def test_what_reads_the_environment_stays_as_written(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    config = compose("vars.token=${oc.env:TOKEN}", "vars.url=x/${vars.token}").config
    assert config["vars"] == {"token": "${oc.env:TOKEN}", "url": "x/${vars.token}"}


def test_a_launcher_chosen_anew_keeps_the_runs_ranks():
    launcher = change(compose("launcher=slurm", "launcher.ranks=2", "launcher.nodes=3"), "launcher=local")[
        "launcher"
    ]
    assert (launcher["kind"], launcher["ranks"], launcher["nodes"]) == ("local", 2, 1)


def test_a_preset_cannot_be_chosen_for_a_run_that_exists():
    with pytest.raises(InputError, match="experiment cannot be chosen"):
        change(compose(), "experiment=shakespeare")


def test_a_preset_that_adds_a_group_is_told_how_to_override_it(project):
    (project / "conf/experiment/adding.yaml").write_text("defaults:\n  - model: mine\n")
    with pytest.raises(InputError, match="`- override /model: mine`"):
        compose("experiment=adding")


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        (["--hydra-help"], "--config-name"),
        (["--cfg", "hydra"], "BasicSweeper"),
        (["-sc", "install=bash"], "complete -o"),
    ],
)
def test_hydras_own_flags_print_and_start_nothing(project, flags, printed):
    assert printed in project.onward("train", *flags).out
    assert not (project / "runs").exists()


def test_overrides_need_no_quotes_and_resolvers_work(project):
    (project / "conf/model/odd.yaml").write_bytes(
        "# @package _global_\r\nvars: {t: 12:00}\r\n".encode("utf-8-sig")
    )
    words = [
        "vars.a=~/thé (1).txt",
        "vars.b=[layers.[0-3].*,x]",
        "vars.c=${abspath:x}",
        "vars.d=${cpu_count:}",
    ]
    words += [
        "vars.e=${date:%Y}",
        "vars.f=it's",
        "+vars.g=${vars.t}",
        "model=odd",
        "--cfg",
        "job",
        "--resolve",
        "-p",
        "vars",
    ]
    assert yaml.safe_load(project.onward("train", *words).out) == {
        "a": os.path.expanduser("~/thé (1).txt"),
        "b": ["layers.[0-3].*", "x"],
        "c": str(project / "x"),
        "d": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "e": str(date.today().year),
        "f": "it's",
        "t": "12:00",
        "g": "12:00",
    }
    assert "experiment/tiny" in project.onward("train", "experiment=tiny", "--info", "defaults").out


def test_names_that_look_like_numbers_stay_as_typed(project):
    words = ["run.dir=2024_01", "run.name=1.10", "run.root=1e-3", "data.path=true", "init.path=null"]
    config = yaml.safe_load(project.onward("train", *words, "--cfg", "job").out)
    assert config["run"] == {"dir": "2024_01", "name": "1.10", "root": "1e-3"}
    assert (config["data"]["path"], config["init"]["path"]) == ("true", None)


def test_another_target_starts_afresh_and_empty_sections_have_their_defaults(project):
    preset = (
        "optimizer: {_target_: torch.optim.SGD, momentum: 0.9}\nmodel: {_target_: mine.Net}\nrun:\nlog:\n"
    )
    (project / "conf/experiment/bare.yaml").write_text(preset)
    words = ["experiment=bare", "data._target_=mine.data", "task._target_=mine.task", "~mlflow.uri"]
    project.onward("train", *words, "duration=2", "mlflow.live=false")
    config = yaml.safe_load((project / "runs/bare/run_0/config.yaml").read_text())
    assert config["optimizer"] == {"_target_": "torch.optim.SGD", "momentum": 0.9}
    assert (config["model"], config["log"]) == ({"_target_": "mine.Net"}, {"every": 10})


def test_a_primary_config_of_the_users_works_by_name(project):
    primary = "defaults: [model: mine, data: mine, task: mine, _self_]\nduration: 2\nmlflow: {live: false}\n"
    (project / "conf/config.yaml").write_text(primary)
    project.onward("train", "-cn", "config", "run.dir=run")
    assert record(project / "run")["step"] == 2
