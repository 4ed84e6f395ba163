"""Restoring at an update boundary, in a process that has trained on, against restoring in a new one."""

import os
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, Hook
from onward.checkpoint import tensor_files
from onward.hooks.ema import EMA
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken
from onward.run import disk
from support import assert_equal, training_state, weights
from support.training import Calls, fit, pause_at, paused

REWIND = '''
import mine, onward, torch
from onward.checkpoint.reader import CheckpointReader
from onward.train.coordinator import Coordinator
from onward.train.loop import Loop


class Counting(mine.Net):
    """Has a buffer that grows."""

    def __init__(self):
        super().__init__(batch_norm=True)
        self.register_buffer("recent", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.recent = torch.cat([self.recent, x.mean()[None]])
        return super().forward(x) + self.recent.sum() / 100


def rewind(at=None, to=4, names=None):
    """Once the loop has nothing pending after update `at`, restore the checkpoint of step `to`."""
    run_pending = Loop.run_pending

    def then_restore(loop):
        nonlocal at
        run_pending(loop)
        if loop.progress.state.step == at and not loop.coordinator.signal:
            at = None
            loop.saver.checkpointer.collect(announce=False)  # it is written in the background
            with CheckpointReader(loop.attempt.run.checkpoints.choose(str(to))) as reader:
                loop.saver.checkpointer.restore(reader, names or loop.saver.checkpointer.states)
            run_pending(loop)

    Loop.run_pending = then_restore
    Coordinator.must_meet = lambda *_: True  # or several ranks would pass it by when nothing is pending
    return onward.Hook()
'''

JOB = [
    "model._target_=more.Counting",
    "data.size=24",
    "hooks=[trouble,ema]",
    "hooks.rewind._target_=more.rewind",
    "checkpoint={every:null,keep_every:4,keep_best:0}",
    "eval.every=2",
    "components.late={match:blocks.0.*,start_after:5,scheduler:linear}",
]
VARIANTS = {
    "fp16 and plateau": (1, ["precision=fp16", "scheduler=plateau", "scheduler.patience=0", "workers=1"]),
    "a replayed stream": (1, ["data.kind=stream", "data.size=36", "data.val=6"]),
    "a stream with state": (1, ["data.kind=stateful", "data.size=36", "data.val=6"]),
    "ddp": (2, []),
    "fsdp": (2, ["strategy=fsdp", "memory.blocks=blocks.*"]),
}


@pytest.fixture(params=VARIANTS)
def job(project, request):
    (project / "more.py").write_text(REWIND)
    ranks, words = VARIANTS[request.param]

    def train(run, *more, code=0):
        if ranks == 1:
            project.train(run, *JOB, *words, *more, code=code)
        else:
            project.ranks(ranks, run, *JOB, *words, *more, code=code)
        return {"weights": weights(run), **training_state(run, ranks)}

    return train


@pytest.mark.slow
def test_restoring_everything_in_a_live_process_equals_resuming_in_a_new_one(job):
    job("new", "hooks.trouble.at={step4:TERM}", code=143)
    resumed = job("new", "hooks.trouble.at={step4:TERM}")
    assert_equal(job("live", "hooks.rewind.at=7"), resumed)


@pytest.mark.slow
def test_restoring_some_objects_in_a_live_process_equals_doing_so_in_a_new_one(job):
    rewind = "hooks.rewind={at:7,names:[model,components,hooks.ema]}"
    job("new", rewind, "hooks.trouble.at={step7:TERM}", code=143)
    resumed = job("new", rewind, "hooks.trouble.at={step7:TERM}")
    live = job("live", rewind)
    assert_equal(live, resumed)
    # Three updates are gone from the model, while the run's count went on.
    assert live["schedules"]["default"]["done"] == 12 - 3


@pytest.mark.parametrize("source", ["a resume", "init.path"])
def test_no_file_of_a_checkpoint_stays_open_or_mapped_after_loading(source):
    """On NFS, a folder with such a file cannot be pruned."""
    with paused():
        fit("run", hooks=[pause_at(3)])
    held = []

    def look(trainer):
        process = psutil.Process()
        held.append([each.path for each in [*process.memory_maps(), *process.open_files()]])

    if source == "a resume":
        fit("run", hooks=[Calls(before_step=look)])
    else:
        fit("other", hooks=[Calls(before_step=look)], init={"path": "run", "checkpoint": "latest"})
    assert any(path.endswith("metrics.jsonl") for path in held[0])
    assert not [path for path in held[0] if "/checkpoints/" in path]


def packed_text():
    """Its task tries the model out in `before_fit`."""
    ids = torch.arange(64).view(8, 8) % 7
    rows = TensorDataset(ids, ids, torch.arange(8).expand(8, 8) % 4)
    model = GPT(vocab_size=7, context=8, layers=1, heads=1, width=8)
    return model, Data(rows, info={"packed": True}), NextToken()


@pytest.mark.parametrize("job", [tuple, packed_text])
def test_a_resume_reads_its_checkpoint_once(monkeypatch, job):
    with paused():
        fit("run", *job(), hooks=[EMA(), pause_at(3)])
    folder = Path("run/checkpoints/step_00000003").resolve()
    stored = {(path.name, key) for path in folder.glob("*.safetensors") for key in load_file(path)}
    reads = Counter()

    class Counting:
        def __init__(self, path, *arguments, **options):
            self.name = Path(path).name
            self.file = safe_open(path, *arguments, **options)
            reads[self.name] += 1

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.__exit__(*error)

        def get_slice(self, key):  # for its shape and type
            return self.file.get_slice(key)

        def get_tensor(self, key):
            reads[self.name, key] += 1
            return self.file.get_tensor(key)

    def read_bytes(path, read=disk.read_bytes):
        reads[path.name] += path.parent == folder and path.name.startswith("state.")
        return read(path)

    monkeypatch.setattr(tensor_files, "safe_open", Counting)
    monkeypatch.setattr(disk, "read_bytes", read_bytes)
    with paused():
        fit("run", *job(), hooks=[EMA(), pause_at(5)])
    files = {"state.rank0.json", "state.rank0.safetensors", "model.safetensors"}
    assert +reads == dict.fromkeys(files | stored, 1)


class Clamped(nn.Embedding):
    """Changes its weights in a way that torch does not count as a new version."""

    def forward(self, ids):
        self.weight.data[ids] = self.weight.data[ids].clamp(-0.1, 0.1)
        return super().forward(ids)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding(8, 2, max_norm=0.5),  # shortens the rows that it looks up, in place
        lambda: Clamped(9, 3),
    ],
)
def test_what_a_self_contained_hook_does_by_calling_the_model_is_undone_on_resume(build):
    class Probing(Hook):
        self_contained = True

        def before_fit(self, trainer):
            with trainer.evaluating():
                trainer.model(torch.arange(8))

    def train(run, *hooks):
        torch.manual_seed(0)
        fit(
            run,
            build(),
            Data(torch.arange(8)),
            lambda model, ids: -model(ids).square().sum(),
            [Probing(), *hooks],
            batch_size=1,
            duration=6,
            eval={"every": None},
        )

    train("unbroken", pause_at())
    with paused():
        train("broken", pause_at(3))
    train("broken", pause_at(3))
    assert_equal(weights("broken"), weights("unbroken"))


@pytest.mark.parametrize("mask", [0o002, 0o077])
def test_a_checkpoints_files_follow_the_umask(mask):
    before = os.umask(mask)
    try:
        fit("run", duration=1)
    finally:
        os.umask(before)
    modes = {path.stat().st_mode & 0o777 for path in Path("run/checkpoints/latest").iterdir()}
    assert modes == {0o666 & ~mask}
