import signal

import pytest
import torch

from support import assert_same, record

pytestmark = pytest.mark.gpu
cuda_only = pytest.mark.skipif(not torch.cuda.device_count(), reason="make test-slow compiles on the CPU")

FSDP = "strategy=fsdp memory.blocks=blocks.*"


def interrupted(project, launch, ranks, words):
    """Paused at step 3, and on one rank also killed at step 7, three updates past its checkpoint."""
    launch(ranks, "unbroken", *words)
    trouble = "hooks.trouble.at={step3:TERM" + (",step7:KILL}" if ranks == 1 else "}")
    for code in (143, -signal.SIGKILL, 0) if ranks == 1 else (143, 0):
        launch(ranks, "broken", *words, trouble, code=code)
    assert_same(project / "broken", project / "unbroken")


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        pytest.param(1, "compile=true precision=bf16", marks=cuda_only),
        pytest.param(2, "compile=true precision=bf16", marks=cuda_only),
        pytest.param(2, f"compile=true precision=bf16 {FSDP}", marks=cuda_only),
        (1, "precision=fp32"),
        (1, "precision=bf16 workers=2 hooks=[trouble,ema]"),
        (1, "precision=fp16 micro_batch_size=2"),
        (1, "precision=bf16 memory.recompute=true optimizer=muon"),
        (2, "precision=bf16"),
        (3, "precision=fp16 batch_size=6 micro_batch_size=1"),
        (2, f"precision=fp32 {FSDP}"),
        (2, f"precision=bf16 {FSDP} hooks=[trouble,ema]"),
        (4, "precision=bf16 strategy=hsdp memory.shard_ranks=2 memory.blocks=blocks.*"),
    ],
)
def test_an_interrupted_gpt_ends_with_the_same_bits(project, launch, gpt, device, ranks, words):
    interrupted(project, launch, ranks, [*gpt, *words.split()])
    assert record(project / "broken")["attempts"][-1]["device"].startswith(device)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_interrupted_convolutional_net_ends_with_the_same_bits(project, launch, device, precision):
    (project / "pictures.py").write_text(
        "import onward, torch\n"
        "def data():\n"
        "    pictures = torch.utils.data.TensorDataset(torch.randn(48, 3, 32, 32), torch.arange(48) % 4)\n"
        "    return onward.Data(pictures, pictures, info={'input_shape': (3, 32, 32), 'num_classes': 4})\n"
    )
    words = ["model=cnn", "task=classify", "data._target_=pictures.data", "batch_size=16"]
    interrupted(project, launch, 1, [*words, f"precision={precision}", f"device={device}"])
