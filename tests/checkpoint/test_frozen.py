"""Frozen tensors are stored once for a run, and no checkpoint ever holds a wrong one."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from onward import InputError
from onward.checkpoint import frozen, tensor_files, writer
from onward.checkpoint.init_weights import open_source
from onward.errors import RunError
from onward.hooks.ema import EMA
from onward.run import creation
from onward.run.directory import Run
from support import assert_same, reading, record, saved_steps, wait_for, weights
from support.training import Calls, fit, net, pause_at, paused

ALL = {"checkpoint": {"every": 2, "keep_last": None, "keep_best": 0}}
BLOCK = 300 * 300 * 4  # bytes


def based(tied=False, frozen=True):
    model = net(width=300)
    if tied:
        model.blocks[1][0].weight = model.blocks[0][0].weight
    model.blocks.requires_grad_(not frozen)
    return model


def raw(tensors):
    return {key: (each.dtype, each.shape, each.numpy().tobytes()) for key, each in tensors.items()}


def watching(seen, change=lambda model, step: None):
    def after_step(trainer):
        change(trainer.model, trainer.state.step)
        seen[trainer.state.step] = raw(trainer.model.state_dict())

    return Calls(after_step=after_step)


def written(run):
    """The bytes that each checkpoint added to the disk."""
    known = set()
    sizes = []
    for folder in sorted(Path(run, "checkpoints").glob("step_*")):
        new = {
            each.st_ino: each.st_size for each in map(os.stat, folder.iterdir()) if each.st_ino not in known
        }
        known.update(new)
        sizes.append(sum(new.values()))
    return sizes


def base_of(run, which="latest"):
    return max(Path(run, "checkpoints", which).glob("frozen.model.*"), key=os.path.getsize)


def damage(path, where=-5):
    """In place, and so under each of its names."""
    with path.open("r+b") as file:
        file.seek(where, os.SEEK_END if where < 0 else os.SEEK_SET)
        file.write(b"?")


def refuse_links(*_):
    raise OSError(errno.EPERM, "no hard links")


@pytest.mark.parametrize("links", [True, False])
def test_the_base_is_stored_once_and_a_checkpoint_opens_alone(links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refuse_links)
    seen = {}
    with paused():
        fit("run", based(tied=True), hooks=[EMA(), watching(seen), pause_at(4)], **ALL)
    shutil.copytree("run", "copy")
    shutil.rmtree("run")
    fit("copy", based(tied=True), hooks=[EMA(), watching(seen), pause_at()], **ALL)
    fit("unbroken", based(tied=True), hooks=[EMA(), watching({}), pause_at()], **ALL)
    assert_same("copy", "unbroken")
    first, *later = written("copy")
    assert BLOCK < first < 1.5 * BLOCK and (max(later) < BLOCK / 2 if links else min(later) > BLOCK)
    for step in saved_steps("copy"):
        Path(f"copy/checkpoints/step_{step:08d}").rename(f"alone{step}")
        for path in (f"alone{step}", f"alone{step}/model.safetensors"):
            with open_source(path, scored=False) as source:
                assert raw(source.weights) == seen[step]
        shutil.rmtree(f"alone{step}")


def test_with_nothing_frozen_the_weights_are_one_plain_file_of_format_1():
    model = fit("run", based(tied=True, frozen=False), duration=1).model
    assert raw(load_file("run/checkpoints/latest/model.safetensors")) == raw(model.state_dict())
    fit("frozen", based(), duration=1)
    manifests = [Path(run, "checkpoints/latest/manifest.json").read_text() for run in ("run", "frozen")]
    assert [json.loads(each)["format_version"] for each in manifests] == [1, 2]


def test_any_change_to_a_frozen_tensor_is_saved_and_costs_only_that_tensor():
    def change(model, step):
        bias = model.blocks[0][0].bias.data
        bias[0] = {3: -0.0, 4: -0.0, 7: 5.0, 8: 5.0}.get(
            step, 0.0
        )  # and back to a value that an old file has
        model.spare.requires_grad_(False).weight.data.fill_(torch.nan)

    seen = {}
    fit("run", based(), hooks=[watching(seen, change)], **ALL)
    assert all(raw(weights("run", step)) == seen[step] for step in saved_steps("run"))
    assert max(written("run")[1:]) < BLOCK / 2


def test_parts_that_freeze_and_thaw_resume_exactly_and_cost_nothing_while_they_rest():
    def hooks(seen, *pauses):
        def change(model, step):
            model.blocks[0].requires_grad_(step < 3 or step >= 11)

        return [watching(seen, change), pause_at(*pauses)]

    seen = {}
    fit("unbroken", based(frozen=False), hooks=hooks(seen), duration=14, **ALL)
    assert all(raw(weights("unbroken", step)) == seen[step] for step in saved_steps("unbroken"))
    # Each block that trains has its weight and two moments.
    assert [round(size / BLOCK) for size in written("unbroken")] == [6, 6, 3, 3, 3, 6, 6]
    with paused():
        fit("run", based(frozen=False), hooks=hooks({}, 7), duration=14, **ALL)
    fit("run", based(frozen=False), hooks=hooks({}), duration=14, **ALL)
    assert_same("run", "unbroken")


def test_an_average_of_half_precision_frozen_weights_comes_back_in_float32():
    model = based()
    model.spare = torch.nn.Linear(400, 400, dtype=torch.bfloat16).requires_grad_(False)
    fit("run", model, hooks=[ema := EMA()], duration=2)
    with reading("run") as reader:
        [saved] = reader.read("holders").values()
    assert raw(saved["average"]) == raw(ema.average)
    assert written("run")[0] < 3.5 * BLOCK


@pytest.mark.parametrize("where", [-5, 30])
def test_damage_while_training_is_mended_in_every_checkpoint_by_the_next_save(where, capsys):
    def change(model, step):
        if step == 5:
            wait_for(lambda: Path("run/checkpoints/step_00000004").exists())
            damage(base_of("run", "step_00000004"), where)

    seen = {}
    fit("run", based(), hooks=[watching(seen, change)], **ALL)
    assert "written again from memory" in capsys.readouterr().err
    assert all(raw(weights("run", step)) == seen[step] for step in saved_steps("run"))


@pytest.mark.parametrize("init", [None, "start.pt"])
def test_a_resume_mends_the_shared_file_from_the_starting_weights(init):
    torch.save({key: value / 2 for key, value in based().state_dict().items()}, "start.pt")
    settings = {"init": {"path": init}, **ALL}
    with paused():
        fit("run", based(), hooks=[pause_at(5)], **settings)
    damage(base_of("run"))
    fit("run", based(), **settings)
    fit("unbroken", based(), **settings)
    assert record("run")["attempts"][-1]["start_step"] == 5
    assert_same("run", "unbroken")
    assert raw(weights("run", 2)) == raw(weights("unbroken", 2))


def test_a_shared_file_that_nothing_can_make_again_is_refused():
    change = Calls(before_fit=lambda trainer: trainer.model.blocks[0][0].weight.data.mul_(2))
    with paused():
        fit("run", based(), hooks=[change, pause_at(5)], **ALL)
    damage(base_of("run"))
    with pytest.raises(RunError, match="Restore"):
        fit("run", based(), hooks=[change, pause_at()], **ALL)
    with pytest.raises(InputError, match="does not match its checksum"):
        fit("other", based(), init={"path": "run/checkpoints/latest/model.safetensors"})


def test_a_fork_has_one_base_of_its_own():
    fit("run", based(), eval={"every": 2}, checkpoint={"every": 2, "keep_best": 3})
    source = Run("run")
    creation.fork(source, source.checkpoints.latest(), Path("fork"))
    assert len(written("fork")) > 1 and max(written("fork")[1:]) < BLOCK / 2
    assert not base_of("fork").samefile(base_of("run"))
    assert raw(weights("fork")) == raw(weights("run"))


SHARDED = """
import mine, onward


def model():
    net = mine.Net(width=301)
    net.blocks.requires_grad_(False)
    return net


class Nudge(onward.Hook):
    def after_step(self, trainer):
        if trainer.state.step == 7:  # on one rank's rows alone
            rows = trainer.model.blocks[0][0].bias.data.to_local()
            rows += trainer.rank % 2
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "words"), [(2, ["strategy=fsdp"]), (4, ["strategy=hsdp", "memory.shard_ranks=2"])]
)
def test_shards_are_shared_mended_and_joined(project, ranks, words):
    (project / "more.py").write_text(SHARDED)
    job = [*words, "model._target_=more.model", "hooks=[trouble,ema]", "memory.blocks=blocks.*"]
    job += ["hooks.nudge._target_=more.Nudge", "checkpoint={every:2,keep_last:null,keep_best:0}"]
    project.ranks(ranks, "unbroken", *job)
    project.ranks(ranks, "run", *job, "hooks.trouble.at={step4:TERM}", code=143)
    [shard] = Path("run/checkpoints/latest").glob("frozen.model.rank1.*")
    damage(shard)
    project.ranks(ranks, "run", *job, "hooks.trouble.at={step4:TERM}")
    assert raw(weights("run")) == raw(weights("unbroken"))
    assert max(written("run")[1:]) < 0.7 * BLOCK
    moved = weights("run")["blocks.0.0.bias"] - weights("run", 2)["blocks.0.0.bias"]
    assert moved.round().tolist() == [0] * 151 + [1] * 150


def test_a_large_base_on_the_host_is_saved_without_a_copy(monkeypatch):
    monkeypatch.setattr(writer, "_TOO_LARGE_TO_COPY", BLOCK)
    write, addresses, seen, model = tensor_files.write, [], {}, based(tied=True)

    def noting(path, tensors):
        addresses.extend(each.data_ptr() for key, each in tensors.items() if key == "blocks.0.0.weight")
        write(path, tensors)

    monkeypatch.setattr(tensor_files, "write", noting)
    hook = watching(seen, lambda model, _: model.blocks[0][0].weight.data.add_(1e-3))
    fit("out", model, hooks=[hook], **ALL)
    assert addresses == [model.blocks[0][0].weight.data_ptr()] * len(saved_steps("out"))
    for step in saved_steps("out"):
        assert raw(weights("out", str(step))) == seen[step]


def test_a_base_of_several_files_is_linked_and_mended_file_by_file(monkeypatch):
    monkeypatch.setattr(frozen, "_FILE_BYTES", 1.5 * BLOCK)
    with paused():
        fit("run", based(), hooks=[pause_at(5)], **ALL)
    assert len(list(Path("run/checkpoints/latest").glob("frozen.model.*"))) == 2
    damage(base_of("run"))
    fit("run", based(), **ALL)
    fit("unbroken", based(), **ALL)
    assert_same("run", "unbroken")
    assert max(written("run")[1:]) < BLOCK / 2
