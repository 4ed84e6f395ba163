import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
pytest.importorskip("transformers", reason="needs the hf extra")

SCRIPT = """
import json, warnings, torch
from support import simulated
from support.chats import tiny_model
kind = "cuda" if torch.cuda.is_available() else "sim"
if kind == "sim":
    simulated.install()
from onward.recipes.decoding import Decoder, Request
from onward.recipes.gpt import GPT

torch.manual_seed(0)
found = []
for model in (GPT(264, 128, 1, 2, 16, tied=False, init_std=0.5), tiny_model(initializer_range=0.5)):
    decoder = Decoder(model.double().eval(), 264, temperature=1.0)
    def write():
        torch.manual_seed(0)
        return decoder([Request(list(range(5, 5 + n)), 24, range(16)) for n in (1, 4, 9)])
    expected = write()
    model.to(kind)
    same = write() == expected
    getattr(torch, kind).set_sync_debug_mode("warn")
    waits = []
    for ends in ((), (999,)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Decoder(model, 264)([Request(list(range(5, 5 + n)), 64, ends) for n in (1, 4, 9)])
        waits.append(len(caught))
    getattr(torch, kind).set_sync_debug_mode("default")
    found.append((same, *waits))
print(json.dumps(found))
"""


def test_a_device_draws_the_tokens_of_the_cpu_and_is_not_waited_for_at_each():
    tests = str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for same, without_stops, with_stops in json.loads(done.stdout.splitlines()[-1]):
        assert same
        assert 1 <= without_stops <= 12  # to send the prompts, read them, and fetch the 64 tokens
        assert with_stops <= without_stops + 32
