import pytest

TRAIN = ("train", "experiment=gated")
SHARING = ("launcher.runs_per_gpu=2",)
PACKED = (*SHARING, "launcher=slurm", "launcher.gpus=1", "launcher.retries=0", "launcher.wait=true")
UNLEASED = ("launcher.max_parallel=2", "device=cpu")  # as with device=cuda:0 or mps
ON_SLURM = [pytest.mark.slurm, pytest.mark.exhaustive, pytest.mark.xdist_group("slurm")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "memory"),
    [
        pytest.param(SHARING, "gpu", id="local"),
        pytest.param((*PACKED, "device=cpu"), "gpu", id="packed", marks=ON_SLURM),
        pytest.param(UNLEASED, "gpu", id="unleased", marks=pytest.mark.exhaustive),
        pytest.param(UNLEASED, "host", id="host", marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_that_shares_memory_shrinks_as_it_would_alone_and_only_one_that_fits_nowhere_fails(
    gated, request, where, memory
):
    if "launcher=slurm" in where:
        request.getfixturevalue("slurm")
    gpu = "hooks.gpu={_target_:tight.SharedGpu,room:4,seed:${seed},hog:1,memory:" + memory + "}"
    words = (*TRAIN, "batch_size=8", "micro_batch_size=auto", gpu)
    shared = ("hooks.gate.steps=[2]", "run.dir=sweep", *where)
    sweep = gated.start(*words, "-m", "seed=0,1", *shared, CUDA_VISIBLE_DEVICES="67")
    for seed in (0, 1):
        gated.at_gate(2, seed=seed)
    gated.open_gate(2, seed=0)  # the other holds its memory meanwhile
    gated.until(lambda: gated.run("sweep/run_0").read().attempts[0].status != "running")
    gated.open_gate(2, seed=1)
    gated.finish(sweep, 1)

    gated.onward(*words, "run.dir=alone")
    fits, hog, alone = (gated.run(name).read() for name in ("sweep/run_0", "sweep/run_1", "alone"))
    assert fits.attempts[0].crowded == memory
    assert fits.shrinks == alone.shrinks and {each.size for each in alone.shrinks} == {4}
    assert gated.result("sweep/run_0") == gated.result("alone")
    assert hog.failed_for_good() and "one sample at a time" in hog.cause()
