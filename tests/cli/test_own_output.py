"""The user's logging and prints, on the terminal and in `onward logs`."""

import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.training import Calls, fit

TALK = """
import logging
from onward import Hook

class Talk(Hook):
    def after_step(self, trainer):
        if trainer.state.step == 2:
            logging.getLogger(__name__).debug("MY_DEBUG")
            logging.getLogger(__name__).info("MY_INFO_%d", trainer.rank)
            logging.getLogger(__name__).warning("MY_WARNING_%d", trainer.rank)
            print("\\x1b[1mMY_PRINT", trainer.rank, sep="_")
"""
WORDS = ["hooks.talk._target_=talk.Talk", "duration=3"]


def counts(text, rank=0):
    assert "MY_DEBUG" not in text
    return [text.count(f"MY_{kind}_{rank}") for kind in ("INFO", "WARNING", "PRINT")]


@pytest.mark.parametrize(
    "setup", ["", "logging.basicConfig(level='INFO', format='%(asctime)s OWN %(message)s')"]
)
def test_each_line_arrives_once(project, setup):
    (project / "talk.py").write_text(TALK + setup)
    for text in (project.train("run", *WORDS).text, project.onward("logs", "run").out):
        assert counts(text) == [1, 1, 1] and text.count("Finished at step 3") == 1
        assert ("OWN MY_INFO" in text) == bool(setup)


@pytest.mark.slow
def test_the_lines_of_a_sweep_on_two_ranks_arrive_once(project):
    (project / "talk.py").write_text(TALK)
    project.train("sweep", "-m", "launcher.ranks=2", *WORDS)
    text = project.onward("logs", "sweep/run_0").out
    assert counts(text, 0) == counts(text, 1) == [1, 1, 1]


@pytest.mark.slow
def test_the_progress_bar_stays_out_of_the_log(project):
    (project / "talk.py").write_text(TALK)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "onward", "train", "experiment=tiny", "run.dir=run", *WORDS]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):  # how a terminal tells that its last writer has gone
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    kept = (project / "run/logs/rank_0.log").read_text()
    assert counts(shown.decode()) == counts(kept) == [1, 1, 1]
    assert "━" in shown.decode() and "━" not in kept and kept.count("Finished at step 3") == 1


def test_a_scripts_output_arrives_and_its_logging_stays_as_it_was(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])

    def after_step(trainer):
        logging.getLogger("script").info("MY_INFO")
        logging.getLogger("httpx").info("HTTP Request")
        logging.getLogger("httpx2").info("HTTP Request")
        print("10%\r50%\r100% done")
        try:
            raise KeyError("MY_CAUSE")
        except KeyError:
            logging.getLogger("script").exception("caught")

    def setup():
        return logging.root.level, logging.root.handlers[:], logging.lastResort, dict(vars(sys.stdout))

    before = setup()
    fit("run", hooks=[Calls(after_step=after_step)], duration=1)
    assert setup() == before
    kept = Path("run/logs/rank_0.log").read_text()
    assert capsys.readouterr().out.count("MY_INFO") == kept.count("MY_INFO") == 1
    assert "HTTP Request" not in kept
    assert "100% done" in kept and "50%" not in kept and "KeyError: 'MY_CAUSE'" in kept
