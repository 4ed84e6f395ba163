"""A frozen base stays on its device at a save, and is saved all the same when it changes."""

import hashlib

import pytest
import torch
from torch import nn

from onward import Data
from onward.checkpoint import tensor_files, writer
from onward.checkpoint.checksum import checksums
from onward.run import files
from support import saved_steps, weights
from support.training import Calls, fit, pause_at, paused

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [0, 1, 7, 4 << 14, (4 << 14) + 6])
def test_a_checksum_is_that_of_whole_numbers_in_python(device, size):
    def words(data, width):
        return [
            int.from_bytes(data[n : n + width], "little", signed=True) for n in range(0, len(data), width)
        ]

    tensor = torch.randint(256, (size + 1,), dtype=torch.uint8)
    values = words(tensor[1:].numpy().tobytes() + bytes(-size % 4), 4)
    factors = [each | 1 for each in words(hashlib.shake_128(b"onward").digest(8 << 14), 8)]
    sums = [sum(map(int.__mul__, values[n:], factors)) % 2**64 for n in range(0, len(values), len(factors))]
    text = f"torch.uint8[{size}]".encode() + b"".join(each.to_bytes(8, "little") for each in sums)
    assert checksums([tensor.to(device)[1:]]) == [hashlib.sha256(text).hexdigest()[:32]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_checksums_follow_the_bits_and_neither_the_device_nor_the_layout(device, dtype):
    base = torch.randn(1100, 2048).to(dtype)
    base[-1, -1] = 0
    last = base.clone()
    last[-1, -1] = -0.0
    others = [-base, base.roll(1, 0), base.roll(16, 0), base.flip(1), base.view(2048, 1100), last, base[0, 0]]
    found = checksums(each.to(device) for each in [base, *others])
    assert len(set(found)) == len(found)
    assert checksums([base, base.to(device).T.contiguous().T, base[0, 0]]) == [found[0], found[0], found[-1]]


@pytest.mark.parametrize("lent", [False, True])
def test_a_base_is_neither_held_nor_read_again_and_its_changes_are_saved(device, lent, monkeypatch, tmp_path):
    def model():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(300, 300, bias=False), nn.Linear(300, 1))
        layers[0].requires_grad_(False)
        return layers

    def after_step(trainer):
        base = trainer.model[0].weight
        step = trainer.state.step
        if step == 5:
            base.data[[0, 1]] = base.data[[1, 0]]
        base.requires_grad_(step >= 7)
        seen[step] = {key: each.to("cpu", copy=True) for key, each in trainer.model.state_dict().items()}

    def noting(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (note(*given), original(*given))[1])

    def train(*pauses):
        hooks = [Calls(after_step=after_step), pause_at(*pauses)]
        saving = {"every": 1, "keep_last": None}
        task = lambda model, x: model(x).square().mean()  # noqa: E731
        fit(tmp_path / "run", model(), data, task, hooks, duration=8, device=device, checkpoint=saving)

    data = Data(torch.randn(64, 300))
    seen, reserved, written, read = {}, [], [], []
    monkeypatch.setattr(writer, "_TOO_LARGE_TO_COPY", 0 if lent else 1 << 30)
    noting(writer.Staging, "reserve", lambda _, tables: reserved.append((len(seen), tables)))
    noting(
        tensor_files,
        "write",
        lambda path, tensors: "0.weight" in tensors and written.append(path.parent.name),
    )
    noting(files, "sha256", lambda path, *_: path.name.startswith("frozen.") and read.append(len(seen)))
    with paused():
        train(3)
    train()
    assert {step for step, tables in reserved if "0.weight" in tables["model.safetensors"]} == {7, 8}
    assert len(written) == 4  # at steps 1, 5, 7 and 8
    assert read == [3]  # by the resume
    assert saved_steps(tmp_path / "run") == list(seen)
    for step, expected in seen.items():
        torch.testing.assert_close(weights(tmp_path / "run", step), expected, rtol=0, atol=0)
