import pytest

TRAIN = ("train", "experiment=gated")


@pytest.mark.slow
def test_a_run_that_shares_a_gpu_shrinks_as_it_would_alone_and_only_the_one_that_fits_nowhere_fails(gated):
    gpu = "hooks.gpu={_target_:tight.SharedGpu,room:4,seed:${seed},hog:1}"
    words = (*TRAIN, "batch_size=8", "micro_batch_size=auto", gpu)
    shared = ("launcher.runs_per_gpu=2", "hooks.gate.steps=[2]", "run.dir=sweep")
    sweep = gated.start(*words, "-m", "seed=0,1", *shared, CUDA_VISIBLE_DEVICES="67")
    for seed in (0, 1):
        gated.at_gate(2, seed=seed)
    gated.open_gate(2, seed=0)  # the other holds its memory meanwhile
    gated.until(lambda: gated.run("sweep/run_0").read().attempts[0].status == "failed")
    gated.open_gate(2, seed=1)
    gated.finish(sweep, 1)

    gated.onward(*words, "run.dir=alone")
    fits, hog, alone = (gated.run(name).read() for name in ("sweep/run_0", "sweep/run_1", "alone"))
    assert fits.shrinks == alone.shrinks and {each.size for each in alone.shrinks} == {4}
    assert gated.result("sweep/run_0") == gated.result("alone")
    assert hog.failed_for_good() and "one sample at a time" in hog.cause()
