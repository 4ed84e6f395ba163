import json

import pytest


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_a_prediction_on_two_nodes_has_the_rows_of_one_process(gated, slurm):
    gated.onward("train", "experiment=gated", "duration=2", "run.dir=run")
    gated.onward("predict", "run", "here.jsonl")
    words = ("predict", "run", "it's $(there).jsonl", "launcher=slurm", "launcher.nodes=2")
    assert "#SBATCH --nodes=2" in gated.onward(*words, "launcher.dry_run=true")
    assert "Submitted SLURM job" in gated.onward(*words, "launcher.wait=true")
    here, there = ((gated.path / name).read_text().splitlines() for name in ("here.jsonl", words[2]))
    assert len(here) == 8
    for ours, theirs in zip(map(json.loads, here), map(json.loads, there), strict=True):
        assert theirs == {"index": ours["index"], "output": pytest.approx(ours["output"], abs=1e-6)}
    assert "FAILED" in gated.onward(*words, "launcher.wait=true", "data.path=missing.txt", code=1)
