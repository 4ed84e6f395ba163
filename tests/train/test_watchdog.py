"""Hangs of every kind are ended and explained, and no process outlives its run."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from onward.run import writer
from onward.run.directory import Run
from support import record, wait_for
from support.training import fit

HANGS = """
import ctypes, multiprocessing, os, pathlib, re, subprocess, threading, time, torch, mine
from onward import Data, Hook

def hang(kind):
    pathlib.Path("hanging").write_text(str(os.getpid()))
    if kind == "sleep":
        time.sleep(600)
    if kind == "regex":
        re.match("(a+)+$", "a" * 99 + "b")
    if kind == "woken":  # holds the GIL until any signal comes
        ctypes.PyDLL(None).sleep(600)
    if kind == "deadlock":  # holds the GIL, and heeds no signal
        mutex = ctypes.create_string_buffer(64)
        [ctypes.PyDLL(None).pthread_mutex_lock(mutex) for _ in range(2)]

class Hang(Hook):
    def __init__(self, kind, rank=0, child=False):
        self.kind, self.rank, self.child = kind, rank, child

    def after_step(self, trainer):
        if trainer.state.step == 3 and trainer.rank == self.rank:
            if self.child:
                subprocess.Popen(["sleep", "600"])
            hang(self.kind)

class HangEarly(Hang):
    before_step, after_step = Hang.after_step, Hook.after_step

class Stuck(mine.Points):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index == 5:
            hang("deadlock")
        return super().__getitem__(index)

class Untidy(Hook):
    def __init__(self, ending, thread=False):
        self.ending, self.thread = ending, thread

    def after_step(self, trainer):
        if trainer.state.step == 3:
            subprocess.Popen(["sleep", "600"], env={})
            os.system("sleep 600 &")
            pathlib.Path("apart").write_text(str(subprocess.Popen(["sleep", "60"], start_new_session=True).pid))
            self.pool = multiprocessing.Pool(1)
            if self.thread:
                threading.Thread(target=hang, args=["sleep"]).start()
        if trainer.state.step == 4 and self.ending == "raise":
            raise ZeroDivisionError

class Orphaning(Hook):
    def after_step(self, trainer):
        os.system("sleep 600 &")
        os.kill(os.getpid(), 9)

def stuck_worker():
    return Data(Stuck(22))

def stuck_building():
    hang("sleep")
"""


@pytest.fixture
def hangs(project):
    (project / "hangs.py").write_text(HANGS)
    return project


def hook(kind, more=""):
    return f"+hooks.hang={{_target_:hangs.Hang,kind:{kind}{more}}}"


def start(project, *words):
    return project.start("train", "experiment=tiny", "run.dir=run", *words)


def survivors(session):
    """Each command has a session of its own, which its children inherit."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def assert_all_end(started):
    try:
        wait_for(lambda: not survivors(started.pid), 15)
    finally:
        for process in survivors(started.pid):
            process.kill()


def reason(project):
    (row,) = json.loads(project.onward("status", "run", "--json").out)
    assert row["status"] == "failed" and record(project / "run")["attempts"][-1]["transient"]
    return row["error"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code", "who"),
    [
        ([hook("regex")], 1, "rank 0 is stuck"),
        slow([hook("woken")], 1, "rank 0 is stuck"),
        slow([hook("deadlock", ",child:true")], -signal.SIGKILL, "rank 0 is stuck"),
        slow(["data._target_=hangs.stuck_building"], 1, "rank 0 is stuck"),
        (["data._target_=hangs.stuck_worker", "workers=2"], 1, "a loader worker of rank 0 is stuck"),
    ],
    ids=str,
)
def test_a_hang_fails_the_run_says_where_and_leaves_no_process(hangs, words, code, who):
    started = start(hangs, "watchdog=4s", *words)
    result = started.wait(code, seconds=60)
    assert_all_end(started)
    said = reason(hangs)
    assert said.startswith("The watchdog saw no progress for 4s") and f"{who} at hangs.py:" in said
    assert "in hang\n" in result.err and "in hang\n" in (hangs / "run/logs/rank_0.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unanswered"), [("Hang", 0), ("HangEarly", 1)])
def test_the_rank_that_others_wait_for_is_named_and_the_collectives_are_dumped(hangs, name, unanswered):
    """After `after_step`, ranks on one host wait in no collective."""
    words = [hook("regex", ",rank:1"), f"hooks.hang._target_=hangs.{name}", "watchdog=8s"]
    first, _ = hangs.ranks(2, "run", *words, code=1)
    assert "rank 1 is stuck at hangs.py:" in reason(hangs) and "rank 0 waits for another rank" in first.err
    traces = [json.loads((hangs / f"run/logs/gloo_trace_rank_{n}.json").read_text()) for n in range(2)]
    newest = [trace["entries"][-1]["record_id"] for trace in traces]
    assert newest[0] == newest[1] + unanswered


def test_a_killed_trainer_takes_its_hung_workers_along(hangs):
    started = start(hangs, "data._target_=hangs.stuck_worker", "workers=2", "watchdog=null")
    wait_for((hangs / "hanging").exists)
    os.kill(started.pid, signal.SIGKILL)
    assert_all_end(started)


@pytest.mark.slow
def test_a_killed_trainer_takes_the_users_subprocess_along(hangs):
    started = start(hangs, hook("sleep", ",child:true"))
    wait_for((hangs / "hanging").exists)
    time.sleep(8)  # the sentinel looks for new children now and then, and shows nothing of it
    os.kill(started.pid, signal.SIGKILL)
    assert_all_end(started)


def test_a_killed_trainer_takes_along_a_new_process_whose_parent_has_ended(hangs):
    started = start(hangs, "+hooks.orphan={_target_:hangs.Orphaning}")
    started.wait(-signal.SIGKILL)
    assert_all_end(started)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "code"), [("finish", 0), ("raise", 1), ("raise,thread:true", 1)])
def test_a_command_that_ends_leaves_only_what_was_set_apart(hangs, how, code):
    """A whole interpreter, since a forked process skips Python's shutdown."""
    words = [
        "experiment=tiny",
        "run.dir=run",
        "watchdog=10s",
        f"+hooks.it={{_target_:hangs.Untidy,ending:{how}}}",
    ]
    with (hangs / "said").open("w") as said:
        started = subprocess.Popen(
            [sys.executable, "-m", "onward", "train", *words], stderr=said, start_new_session=True
        )
    try:
        assert started.wait(90) == code
    finally:
        assert_all_end(started)
    os.kill(int((hangs / "apart").read_text()), signal.SIGKILL)  # it is still there
    text = (hangs / "said").read_text()
    assert "left running: sleep" in text and (" in hang\n" in text) == ("thread" in how)
    assert "left running: sleep" in (hangs / "run/run.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_to_be_suspended_is_no_hang(project, send):
    started = start(project, "watchdog=5s", "hooks.trouble.delay=0.5")
    wait_for(lambda: (project / "run/checkpoints/latest").exists())
    send(started.pid, signal.SIGSTOP)
    time.sleep(7)
    send(started.pid, signal.SIGCONT)
    started.wait(0)


def test_a_script_is_left_with_no_child_and_its_own_handler():
    before = psutil.Process().children(), signal.getsignal(signal.SIGURG)
    fit("run", workers=1)
    assert (psutil.Process().children(), signal.getsignal(signal.SIGURG)) == before


def test_the_hang_of_an_outdated_attempt_does_not_fail_the_run():
    fit("run")
    assert not writer.record_failure(Run("run"), "a hang", attempt_id="an earlier one")
    assert record("run")["status"] == "finished"


@pytest.mark.slow
def test_a_launched_run_that_is_killed_for_its_hang_keeps_the_reason(hangs):
    start(hangs, hook("deadlock", ",rank:1"), "watchdog=15s", "launcher.ranks=2").wait(1)
    assert "rank 1 is stuck at hangs.py:" in reason(hangs)


DEBUGGED = """
import mine, onward
class Look(onward.Hook):
    def before_fit(self, trainer):
        breakpoint()
given = dict(duration=2, batch_size=4, watchdog="6s", run={"dir": "run"}, mlflow={"live": False}, device="cpu")
onward.Trainer(mine.Net(), mine.data(), mine.task, [Look()], **given).fit()
"""


@pytest.mark.slow
def test_to_sit_at_a_debuggers_prompt_is_no_hang(project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", DEBUGGED], **pipes) as script:
        next(line for line in script.stdout if line.startswith("> "))
        time.sleep(9)
        script.communicate("continue\n", timeout=60)
    assert script.returncode == 0 and record("run")["status"] == "finished"
