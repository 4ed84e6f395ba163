"""A resolver of the user's own on a cluster."""

import pytest

from support import curves

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm")]


def test_a_job_finds_the_resolver_that_its_config_still_needs(gated, slurm):
    (gated.path / "hydra_plugins").mkdir()
    (gated.path / "hydra_plugins/resolvers.py").write_text(
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('half', lambda x: float(x) / 2)"
    )
    gated.env["RATE"] = "0.5"
    words = ("lr=${half:${oc.env:RATE}}", "scheduler=constant", "duration=2", "run.dir=run")
    gated.onward("train", "experiment=gated", "launcher=slurm", "launcher.wait=true", *words)
    assert curves(gated.path / "run")["lr/default"][2] == 0.25
