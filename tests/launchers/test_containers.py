"""`launcher.srun` and `launcher.python`, and the user's text on its way to a job."""

import json
import shlex
import sys

import pytest

from onward.config.fields import fill
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward_launchers import sbatch, srun

SUBMIT = ("train", "experiment=gated", "launcher=slurm", "run.dir=out")
ODD = """a b 'c' "d" $HOME $(id) `id` 100%j #e"""


def on_the_cluster(test):
    for mark in (pytest.mark.slow, pytest.mark.slurm, pytest.mark.xdist_group("slurm")):
        test = mark(test)
    return test


def settings(**values):
    return fill(LauncherSettings, {"kind": "slurm", "dry_run": True, **values}, "launcher.")


@pytest.mark.parametrize(
    "given",
    [
        {"container_image": "a b.sqsh", "container-mounts": ["/x:/x", "/y:/y"], "overlap": True, "mpi": None},
        ["--container-image=a b.sqsh", "--container-mounts=/x:/x,/y:/y", "--overlap"],
        "--container-image='a b.sqsh' --container-mounts=/x:/x,/y:/y --overlap",
    ],
)
def test_options_for_srun_are_a_mapping_a_list_or_a_line(given):
    expected = ["--container-image=a b.sqsh", "--container-mounts=/x:/x,/y:/y", "--overlap"]
    assert srun.options(settings(srun=given)) == expected


def test_python_is_a_line_a_list_or_a_path_with_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    path = tmp_path / "my python"
    path.touch()
    assert srun.python(settings()) == [sys.executable]
    assert srun.python(settings(python=str(path))) == [str(path)]
    assert srun.python(settings(python=["run", "a b"])) == ["run", "a b"]
    assert srun.python(settings(python="run ~/a.sif '$b c'")) == ["run", "/home/me/a.sif", "$b c"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"srun": {"ntasks": 4}}, "launcher.ranks"),
        ({"srun": "--overlap -N2"}, "launcher.nodes"),
        ({"srun": "apptainer exec"}, "launcher.python"),
        ({"srun": {"a b": 1}}, "long options"),
        ({"python": "run 'a.sif python"}, "as a list"),
        ({"python": {"image": "a"}}, "line of words"),
    ],
)
def test_what_srun_cannot_take_is_refused_before_queueing(values, message):
    with pytest.raises(InputError, match=message):
        sbatch.check(settings(**values))


@on_the_cluster
def test_ranks_run_in_a_wrapper_save_through_it_and_get_the_users_text_as_typed(gated, slurm, unbroken):
    # Like many a site's, this wrapper stays in the way of signals.
    wrapper = gated.path / "wrap.sh"
    wrapper.write_text('#!/bin/sh\nexport WRAPPED="$1"\nshift\n"$@"\n')
    wrapper.chmod(0o755)
    text = f"{ODD}\nsecond line"
    site = {
        "kind": "slurm",
        "python": shlex.join([str(wrapper), text, sys.executable]),
        "srun": {"job-name": ODD, "chdir": "/"},
        "sbatch": {"comment": ODD},
    }
    (gated.path / "conf/launcher").mkdir(exist_ok=True)
    (gated.path / "conf/launcher/site.yaml").write_text(json.dumps(site))
    name = "out 'a' $b %j\nc"
    words = ("launcher=site", "launcher.nodes=2", f'run.dir="{name}"', "hooks.gate.steps=[7]")
    gated.onward("train", "experiment=gated", *words, "hooks.gate.linger=2")
    job = gated.run(name).read().ticket.slurm_job
    assert [gated.at_gate(7, rank=rank)["env"]["WRAPPED"] for rank in range(2)] == [text, text]
    assert slurm.call("squeue", "--noheader", f"--jobs={job}", "--format=%k") == f"{ODD}\n"
    assert ODD in slurm.call("scontrol", "show", "step", f"{job}.0")
    slurm.call("scancel", "--signal=USR2", job)
    assert slurm.ends(job) == "COMPLETED"
    assert [attempt.start_step for attempt in gated.run(name).read().attempts] == [0, 7]
    assert gated.result(name) == unbroken(2)


@on_the_cluster
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+launcher.srun.container-image=a.sqsh", "unrecognized option '--container-image=a.sqsh'"),
        ("launcher.python=no-such-runtime exec a.sif python", "no-such-runtime: not found"),
        (f"launcher.python=env -i {sys.executable}", "cleared the environment"),
    ],
)
def test_a_container_that_cannot_start_is_explained_and_not_retried(gated, slurm, word, message):
    assert message in gated.onward(*SUBMIT, word, "launcher.check_data=false", "launcher.wait=true", code=2)
    assert slurm.call("squeue", "--noheader") == ""
