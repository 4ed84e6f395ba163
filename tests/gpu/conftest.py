"""`make test-gpu`. Without a GPU the same jobs run on the CPU, smaller, so that these tests do not rot."""

import itertools

import numpy as np
import pytest
import torch

from support.presets import sharing_gpus

CUDA = torch.cuda.device_count() > 0


@pytest.fixture
def device():
    return "cuda" if CUDA else "cpu"


@pytest.fixture
def gpt(project, device):
    """A job whose attention is long enough for its backward pass to be split, and so to add in any order."""
    context = 512 if CUDA else 8
    np.random.default_rng(0).integers(256, size=60 * context, dtype=np.uint16).tofile(project / "tokens.bin")
    return [
        *("model=gpt", f"model={{layers:2,heads:2,width:{128 if CUDA else 16},dropout:0.1,rotary:false}}"),
        *("data=tokens", f"data={{path:tokens.bin,context:{context},val_fraction:0.14}}"),
        *("task=next_token", "task.sample_tokens=0", "batch_size=4", "lr=1e-3", f"device={device}"),
    ]


@pytest.fixture
def launch(project):
    """Starts an attempt as on a fresh node, whose compile cache is empty."""
    numbers = itertools.count()

    def launch(ranks, run, *words, code=0):
        cache = project / f"cache_{next(numbers)}"
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        started = project.start_ranks(
            ranks,
            *("train", "experiment=tiny", f"run.dir={run}", *words),
            env=environment,
            env_of=sharing_gpus(ranks),
        )
        results = [each.wait(None) for each in started]
        assert results[0].code == code, "\n".join(each.text for each in results)

    return launch
