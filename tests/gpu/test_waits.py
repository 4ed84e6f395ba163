import json

import pytest
import torch

from support import presets

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, "precision=fp32"),
        (1, "precision=fp16 micro_batch_size=2 workers=1 hooks=[ema]"),
        (2, "precision=bf16"),
        (2, "precision=bf16 strategy=fsdp memory.blocks=blocks.*"),
    ],
)
def test_the_host_waits_for_the_device_once_in_an_update(project, launch, device, ranks, words):
    counted = ["task._target_=counting.Counting", "data={size:120,val:0}", "checkpoint.every=100"]
    launch(ranks, "run", *counted, "log.every=1", f"device={device}", *words.split())
    counts = json.loads((project / "counts_0.json").read_text())
    assert (counts["waits"], counts["pickled"]) == (device == "cuda", 0)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="the simulated device has a test of its own")
@pytest.mark.parametrize(("name", "ranks", "micro_batches"), presets.WAITS_COUNTED)
def test_so_it_does_in_every_preset(project, name, ranks, micro_batches):
    presets.write_files(project.path)
    waits = presets.waits(project, presets.JOBS[name], ranks, micro_batches)
    assert sum(waits.values()) == 1, waits
