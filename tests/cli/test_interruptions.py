"""Signals, kills and second writers, through the command line."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from onward.run.directory import Run
from support import assert_same, record, saved_steps, wait_for


def status(project, run):
    return json.loads(project.onward("status", run, "--json").out)[0]["status"]


def waiting_at(project, run, step, *words):
    started = project.start(
        "train", "experiment=tiny", f"run.dir={run}", f"hooks.trouble.at.step{step}=wait", *words
    )
    wait_for((project / f".{run}_{step}_wait").exists)
    return started


def test_each_signal_to_the_whole_group_loses_no_step(project):
    cues = {1: "TERM", 2: "INT", 5: "USR1", 7: "USR2", 9: "HUP"}
    words = [
        *(f"hooks.trouble.at.step{step}={name}" for step, name in cues.items()),
        "hooks.trouble.group=true",
    ]
    for step, name in cues.items():
        result = project.train("run", *words, "workers=2", code=128 + signal.Signals[f"SIG{name}"])
        assert (saved_steps(project / "run")[-1], record(project / "run")["status"]) == (step, "paused")
        assert not result.err and "onward resume run" in result.out
    project.onward("resume", "run", "workers=0")
    project.train("unbroken")
    assert_same(project / "run", project / "unbroken")


def test_a_killed_run_is_lost_and_can_be_moved_and_resumed_from_anywhere(project, tmp_path_factory):
    started = waiting_at(project, "run", 7, "checkpoint.keep_best=0", "workers=1")
    wait_for(lambda: saved_steps(project / "run") == [4])
    assert status(project, "run") == "running"
    for second in (
        ["resume", "run"],
        ["train", "experiment=tiny", "run.dir=run", "hooks.trouble.at.step7=wait"],
    ):
        assert "already running" in project.onward(*second, code=2).err
    children = psutil.Process(started.pid).children()
    assert children
    os.kill(started.pid, signal.SIGKILL)
    wait_for(lambda: status(project, "run") == "lost")
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move(project / "run", elsewhere / "run")
    project.train("unbroken")
    home, project.path = project.path, elsewhere
    assert "Resuming from step 4" in project.onward("resume", "run").out
    assert_same(elsewhere / "run", home / "unbroken")


def test_on_another_host_the_heartbeat_tells(project):
    project.train("run", "hooks.trouble.at.step5=KILL", code=-9)
    for age, expected in [(10, "running"), (600, "lost")]:
        with Run(project / "run").editing() as content:
            content.attempts[-1].host, content.attempts[-1].heartbeat = (
                f"not-{socket.gethostname()}",
                time.time() - age,
            )
        assert status(project, "run") == expected
        project.onward("resume", "run", code=2 if expected == "running" else 0)


def test_a_second_ctrl_c_quits_at_once(project):
    started = waiting_at(project, "run", 2)

    def interrupted_again():
        os.kill(started.pid, signal.SIGINT)
        started.process.join(0.2)
        return started.process.exitcode

    assert wait_for(interrupted_again, 20) == 130 and saved_steps(project / "run") == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_signal_while_torch_is_loading_pauses_before_the_first_update(project):
    command = [sys.executable, "-m", "onward", "train", "experiment=tiny", "run.dir=run"]
    with subprocess.Popen(command, cwd=project.path) as process:
        wait_for(lambda: any("libtorch" in each.path for each in psutil.Process(process.pid).memory_maps()))
        process.terminate()
        process.send_signal(signal.SIGTERM)
        assert process.wait(200) == 143
    assert saved_steps(project / "run") == [0]
    for run in ("run", "unbroken"):
        project.train(run)
    assert_same(project / "run", project / "unbroken")


def test_launches_in_the_same_instant_get_a_directory_each_but_share_none(project):
    for each in [project.start("train", "experiment=tiny", "duration=1") for _ in range(3)]:
        each.wait()
    assert sorted(path.name for path in (project / "runs/tiny").iterdir()) == ["run_0", "run_1", "run_2"]
    words = ["train", "experiment=tiny", "run.dir=one", "hooks.trouble.at.step1=wait"]
    rivals = [project.start(*words) for _ in range(3)]
    wait_for(lambda: [each.process.exitcode for each in rivals].count(2) == 2)
    (project / "go").touch()
    assert sorted(each.wait(None).code for each in rivals) == [0, 2, 2]
    assert len(record(project / "one")["attempts"]) == 1
