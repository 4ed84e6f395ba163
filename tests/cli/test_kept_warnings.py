import json
import logging

from onward.run import creation, logs
from support import record

HOOK = """
import logging, os, signal

log = logging.getLogger("onward.hooks.odd")

class Odd:
    def __init__(self, token):
        log.warning("Built with %s.", token, extra={"kept": True})
        log.warning("Only passing.")

    def after_step(self, trainer):
        if trainer.rank == trainer.world_size - 1:
            log.warning(f"Rank {trainer.rank} saw something.", extra={"kept": True})
        if trainer.state.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
"""
KEPT = {"kept": True}
log = logging.getLogger("onward.test")


def test_the_warnings_of_any_rank_are_kept_once_and_without_secrets(project, monkeypatch):
    (project / "odd.py").write_text(HOOK)
    monkeypatch.setenv("TOKEN", "a-long-secret-value")
    words = ["+hooks.odd._target_=odd.Odd", "+hooks.odd.token=${oc.env:TOKEN}", "duration=8"]
    project.ranks(2, "run", *words, code=143)
    project.ranks(2, "run", *words)
    expected = ["Built with ${oc.env:TOKEN}.", "Rank 1 saw something."]
    assert record("run")["warnings"] == expected
    assert json.loads(project.onward("status", "--json", ".").out)[0]["warnings"] == expected
    assert all(text in project.onward("status", "run").out for text in expected)


def test_a_flood_of_warnings_leaves_room_for_another_kind(tmp_path):
    run = creation.create_run(tmp_path / "run", {"run": {"name": "toy"}})
    with logs.logging_to(run, 0):
        for row in range(1000):
            log.warning(f"Row {row} is odd: {'x' * 5000}", extra=KEPT)
        log.warning("Something else.", extra=KEPT)
    assert run.read().warnings[-1] == "Something else."
    assert (run.path / "run.json").stat().st_size < 10_000


def test_a_warning_that_cannot_be_kept_does_not_end_the_run(tmp_path):
    run = creation.create_run(tmp_path / "run", {"run": {"name": "toy"}})
    with logs.logging_to(run, 0):
        (run.path / "run.json").write_text("{")
        log.warning("Something.", extra=KEPT)
    assert "could not be kept" in run.log_file().read_text()


def test_a_warning_that_many_runs_share_is_listed_once(project):
    for number in range(12):
        with creation.create_run(project / f"all/run_{number}", {"run": {"name": "toy"}}).editing() as each:
            each.warnings = ["Common.", *["Rare."] * (number == 11)]
    listed = project.onward("status", "all").out
    assert listed.count("Common.") == 1 and "run_11: Rare." in listed
