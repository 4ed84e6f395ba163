import pytest


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_a_run_from_two_nodes_with_a_changed_rate_is_reproduced_on_slurm_and_here(gated, slurm):
    there = ("launcher=slurm", "launcher.nodes=2", "launcher.wait=true")
    gated.onward("train", "experiment=gated", "duration=10", "run.dir=run", *there)
    gated.onward("resume", "run", "duration=24", "lr=0.02")
    assert "same bits" in gated.onward("reproduce", "run", "there", "launcher=slurm")
    assert "same bits" in gated.onward("reproduce", "run", "here")
    assert gated.result("there") == gated.result("here") == gated.result("run")
    assert [bool(each.slurm_job) for each in gated.run("there").read().attempts] == [True, True]
    assert not any(each.slurm_job for each in gated.run("here").read().attempts)
