"""Resume under each precision and under torch.compile. The CUDA cases run by `make test-gpu`."""

import pytest
import torch

from support import assert_same, curves, record

cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
two_gpus = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]


def compiled(*words):
    return pytest.param(2, ["compile=true", *words], marks=pytest.mark.slow)


def on_gpu(*words, ranks=1):
    return pytest.param(ranks, ["device=cuda", *words], marks=cuda if ranks == 1 else two_gpus)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        compiled("precision=fp16"),
        compiled("precision=bf16", "strategy=fsdp", "memory.blocks=blocks.*"),
        *[on_gpu(f"precision={name}", "workers=2") for name in ("auto", "fp32", "bf16", "fp16", "fp64")],
        on_gpu("compile=true"),
        on_gpu(ranks=2),
        on_gpu("strategy=fsdp", "memory.blocks=blocks.*", ranks=2),
    ],
    ids=str,
)
def test_a_paused_run_ends_with_the_same_bits(project, ranks, words):
    words = [*words, "data={size:24,val:0}"]
    project.ranks(ranks, "unbroken", *words)
    for code in (143, 0):
        project.ranks(ranks, "broken", *words, "hooks.trouble.at={step5:TERM}", code=code)
    assert_same(project / "broken", project / "unbroken")


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        pytest.param(*case, marks=cuda)
        for case in [("fp64", 1e-6), ("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.02)]
    ],
)
def test_cuda_follows_the_cpu(project, precision, tolerance):
    words = ["model.dropout=0", "batch_size=22", "optimizer=sgd", "data.noise=0"]
    project.train("cpu", *words, "precision=fp64")
    project.train("cuda", *words, f"precision={precision}", "device=auto")
    assert record(project / "cuda")["attempts"][0]["device"].startswith("cuda")
    assert curves(project / "cuda")["train/loss"] == pytest.approx(
        curves(project / "cpu")["train/loss"], rel=tolerance
    )
