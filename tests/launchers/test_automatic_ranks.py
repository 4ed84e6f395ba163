"""`launcher.ranks=auto` on this machine. No such GPUs exist, so the ranks train on the CPU."""

import pytest

from support import record

WORDS = ["launcher.ranks=auto", "device=auto"]
TWO = {"CUDA_VISIBLE_DEVICES": "74,75"}


@pytest.mark.slow
def test_a_sweeps_run_has_a_rank_for_each_gpu_and_a_resume_counts_again(project):
    words = ["-m", "seed=0", "hooks.trouble.at={step3:TERM}", *WORDS]
    project.train("sweep", *words, env=TWO, code=None)
    result = project.onward("resume", "sweep/run_0", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "has trained on 2 rank(s)" in result.err
    assert [(each["ranks"], each["step"]) for each in record("sweep/run_0")["attempts"]] == [(2, 3), (1, 12)]
    project.train("alone", *WORDS, "duration=1", env=TWO)
    assert record("alone")["attempts"][0]["ranks"] == 2


def test_the_doctor_says_how_many(project, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    result = project.onward("doctor", *WORDS, env=TWO, code=None)
    assert "launcher.ranks=auto starts 2 rank(s) here" in result.out
