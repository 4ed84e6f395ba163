import os
import subprocess
from dataclasses import replace

import pytest

from onward.config import yaml_files
from onward.config.fields import fill
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.errors import InputError
from onward.launch import devices, launcher
from onward.run import creation
from onward_launchers import sbatch


@pytest.fixture(autouse=True)
def no_site(monkeypatch, tmp_path_factory):
    """The defaults of a cluster that this machine belongs to would add warnings."""
    empty = tmp_path_factory.mktemp("no_site") / "slurm.conf"
    empty.touch()
    monkeypatch.setenv("SLURM_CONF", str(empty))


def settings(**values):
    return fill(LauncherSettings, values, "launcher.")


def whole(chosen, device="auto"):
    return replace(fill(Settings, {"device": device}), launcher=chosen)


def check(chosen, device="auto"):
    launcher.check([whole(chosen, device)], sweep=False)


def script_of(chosen, count):
    return launcher.scripts([whole(chosen)] * count)[0]


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}


@pytest.mark.parametrize(
    ("written", "minutes"),
    [
        ("12:00:00", 720),
        ("1-12", 2160),
        ("2-00:30", 2910),
        ("1-01:01:00", 1501),
        ("30:00", 30),
        (90, 90),
        (1.5, 2),
        ("2h", 120),
        ("2H", 120),
        ("1.5 hours", 90),
        ("1h30min", 90),
        ("30min", 30),
        ("3d", 4320),
        ("61s", 2),
    ],
)
def test_a_time_limit_is_read_as_people_write_it(written, minutes):
    assert settings(time=written).time_minutes == minutes


@pytest.mark.parametrize(
    ("values", "seconds"),
    [({}, 180), ({"time": "12h"}, 180), ({"time": 2}, 30), ({"warning": "45s"}, 45), ({"warning": 2}, 120)],
)
def test_the_default_warning_fits_a_short_limit(values, seconds):
    assert settings(**values).warning_seconds == seconds


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"time": "10m"}, "10min"),
        ({"time": "3ep"}, "launcher.time"),
        ({"time": 0}, "launcher.time"),
        ({"time": "-5"}, "launcher.time"),
        ({"warning": "soon"}, "launcher.warning"),
        ({"time": "2min", "warning": "120s"}, "does not fit"),
        ({"warning": "20h"}, "18h"),
        ({"memory": 64}, "with a unit"),
        ({"gpus": "many"}, "a100:4"),
        ({"gpus": 2, "ranks": 4}, "GPU for each rank"),
        ({"sbatch": {"array": "0-9"}}, "max_parallel"),
        ({"sbatch": {"no_requeue": True}}, "launcher.retries"),
        ({"sbatch": {"a b": 1}}, "long options"),
        ({"partition": "low\ntouch oops"}, "line break"),
        ({"kind": "local", "dry_run": False, "nodes": 2}, "launcher=slurm"),
        ({"kind": "local", "dry_run": False, "nodes": "1-2"}, "launcher=slurm"),
        ({"nodes": "4-1"}, "fewest first"),
        ({"nodes": "0-2"}, "greater than 0"),
        ({"nodes": 0}, "greater than 0"),
        ({"nodes": "1-"}, "launcher.nodes=1- must be a whole number"),
        ({"nodes": None}, "launcher.nodes cannot be null"),
        ({"nodes": "1-2", "jobs": 2}, "launcher.nodes=1-2"),
        ({"nodes": "1-2", "sbatch": {"gpus_per_task": 1}}, "Use launcher.gpus"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        check(settings(**{"kind": "slurm", "dry_run": True, **values}))


@pytest.mark.parametrize(("written", "asked"), [("1-4", "1-4"), (" 2 - 03", "2-3"), ("2-2", 2), ("3", 3)])
def test_a_range_of_nodes_goes_to_sbatch(written, asked):
    chosen = settings(kind="slurm", nodes=written)
    assert replace(chosen, ranks=2).nodes == asked
    assert f"--nodes={asked}" in directives(script_of(chosen, 1))


def test_only_a_dry_run_works_without_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="sbatch"):
        check(settings(kind="slurm"))
    dry = settings(kind="slurm", dry_run=True)
    check(dry)
    assert "--nodes=1" in directives(script_of(dry, 1))
    assert not list(tmp_path.iterdir())


def test_more_ranks_than_gpus_are_refused_unless_the_run_is_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    check(settings(ranks=2))
    check(settings(ranks=3), device="cpu")
    with pytest.raises(InputError, match="2 can be seen"):
        check(settings(ranks=3))


def test_every_setting_reaches_the_script():
    chosen = settings(
        kind="slurm",
        nodes=2,
        ranks=4,
        gpus="a100:4",
        cpus=6,
        memory="1.5GB",
        time="12:00:00",
        warning="5min",
        partition="low",
        account="lab",
        qos="long",
        constraint="a|b",
        mail="me@example.org",
        max_parallel=3,
        sbatch={"exclusive": True, "contiguous": False, "mail_type": "ALL", "exclude": ["a", "b"]},
    )
    assert directives(script_of(chosen, 10)) == {
        "--nodes=2",
        "--ntasks-per-node=4",
        "--gres=gpu:a100:4",
        "--cpus-per-task=6",
        "--mem=1536M",
        "--time=720",
        "--signal=USR2@300",
        "--partition=low",
        "--account=lab",
        "--qos=long",
        "--constraint='a|b'",
        "--mail-user=me@example.org",
        "--mail-type=ALL",
        "--array=0-9%3",
        "--exclusive",
        "--exclude=a,b",
        "--requeue",
        "--job-name=RUN_NAME",
        "--output=/dev/null",
        "--open-mode=append",
    }


def test_a_failing_setup_line_ends_the_script_and_is_named(tmp_path, monkeypatch):
    folder = tmp_path / "it's $(here)"
    (folder / "RUN_DIR/logs").mkdir(parents=True)
    monkeypatch.chdir(folder)
    script = script_of(settings(kind="slurm", setup=["A='x y'", 'echo "$A"', "false", "echo late"]), 1)
    done = subprocess.run(["bash"], input=script, text=True, env={**os.environ, "SLURM_JOB_ID": "7"})
    assert done.returncode == 1
    assert (
        folder / "RUN_DIR/logs/slurm_7.out"
    ).read_text() == "x y\nError: line 3 of launcher.setup failed.\n"


def test_the_site_profile_holds_only_settings(request):
    profile = yaml_files.load(request.config.rootpath / "slurm/site.yaml")
    script = script_of(settings(**{**profile, "gpus": profile["ranks"]}), 1)
    assert {"--gres=gpu:1", "--time=240"} <= directives(script)


@pytest.mark.parametrize(
    ("values", "idle"),
    [
        ({"gpus": 8}, 7),
        ({"gpus": "a100:4", "ranks": 4}, 0),
        ({"sbatch": {"gres": "gpu:a100:4,lscratch:9"}, "ranks": 2}, 2),
        ({"sbatch": {"gpus": 8}, "nodes": 2}, 3),
        ({"sbatch": {"gpus-per-task": 1}, "ranks": 4}, 0),
    ],
)
def test_gpus_that_would_stand_idle_are_warned_of(monkeypatch, values, idle):
    warnings = []
    monkeypatch.setattr(sbatch.log, "warning", warnings.append)
    check(settings(kind="slurm", dry_run=True, **values))
    assert [f"so {idle} will stand idle" in text for text in warnings] == [True] * bool(idle)


def test_gpus_per_task_leaves_the_ranks_in_sight_of_each_other():
    script = script_of(settings(kind="slurm", sbatch={"gpus-per-task": 1}), 1)
    assert "--gpu-bind=none" in directives(script)


@pytest.mark.parametrize(
    ("reason", "full"),
    [
        ("AssocMaxSubmitJobLimit; Job violates accounting/QOS policy (job submit limit, user's size)", True),
        ("QOSMaxWallDurationPerJobLimit; Job violates accounting/QOS policy (job submit limit)", False),
        ("invalid partition specified: nowhere", False),
    ],
)
def test_a_full_queue_is_told_from_a_job_that_asks_too_much(reason, full):
    assert sbatch.is_full(reason) == full


def test_a_job_is_followed_to_the_cluster_that_sbatch_chose(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(
        '#!/bin/sh\necho "Submitted batch job 7 on cluster ${SBATCH_CLUSTERS#*,}"\n'
    )
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SBATCH_CLUSTERS", "cpu,gpu")
    run = creation.create_run(tmp_path / "run", {"run": {"name": "toy"}, "launcher": {"kind": "slurm"}})
    assert launcher.submit([run], sweep=False) == 0
    assert (run.read().ticket.slurm_job, run.read().ticket.cluster) == ("7", "gpu")


@pytest.mark.parametrize(
    ("values", "ranks"),
    [
        ({}, 1),
        ({"gpus": 0}, 1),
        ({"gpus": "a100:4", "nodes": 2}, 4),
        ({"sbatch": {"gres": "gpu:a100:2,gpu:h100:1,lscratch:9"}}, 3),
        ({"sbatch": {"gpus_per_node": "h100:8"}}, 8),
        ({"sbatch": {"gpus": 6}, "nodes": 3}, 2),
        ({"sbatch": {"gpus-per-task": 1}, "gpus": 4}, 4),
    ],
)
def test_automatic_ranks_follow_the_gpus_of_a_node(monkeypatch, values, ranks):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")  # the login node's
    monkeypatch.setattr(sbatch.log, "warning", pytest.fail)
    chosen = settings(kind="slurm", dry_run=True, ranks="Auto", **values)
    check(chosen)
    assert f"--ntasks-per-node={ranks}" in directives(script_of(chosen, 1))


@pytest.mark.parametrize(
    ("visible", "device", "ranks"), [("4,5,6", "auto", 3), ("4,5,6", "cpu", 1), ("", "auto", 1)]
)
def test_automatic_ranks_follow_the_gpus_of_this_machine(monkeypatch, visible, device, ranks):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.ranks(settings(ranks="auto"), device) == ranks


@pytest.mark.parametrize("values", [{"ranks": None}, {"ranks": 0}, {"ranks": "all"}, {"gpus": "a100:auto"}])
def test_ranks_are_a_count_or_auto(values):
    with pytest.raises(InputError, match=f"launcher.{next(iter(values))}"):
        settings(**values)
