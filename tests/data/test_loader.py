"""Samplers, collation, batched fetches and curricula, against what a plain loop is given."""

import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import StackDataset, Subset, TensorDataset, default_collate

from onward import Data, InputError
from support import assert_same
from support.project import mine
from support.training import Calls, fit, net, pause_at, paused


def batches(run, data, pauses=(), **settings):
    """What the task is given in training, and in evaluation. `data` builds the data for each attempt."""
    seen = {True: [], False: []}

    def task(model, batch):
        seen[model.training].append(batch)
        return model.weight.sum()

    for step in pauses:
        with paused():
            fit(run, nn.Linear(1, 1), data(), task, [pause_at(step)], **settings)
    fit(run, nn.Linear(1, 1), data(), task, **settings)
    return seen[True], seen[False]


class Counting:
    """A sampler that counts the epochs itself."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(8))


def seeded():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "weighted": lambda: torch_data.WeightedRandomSampler([0, 1, 9, 0, 3, 3, 1, 0], 8, generator=seeded()),
    "subset": lambda: torch_data.SubsetRandomSampler(torch.arange(8), seeded()),
    "distributed": lambda: torch_data.DistributedSampler(range(8), num_replicas=1, rank=0),
    "batches": lambda: torch_data.BatchSampler(
        torch_data.RandomSampler(range(8), generator=seeded()), 4, False
    ),
    "counting": Counting,
    "list": lambda: [7, 7, 1, 2, 3, 0, 0, 5],
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_gives_a_plain_loops_indices_through_pauses(kind):
    sampler = SAMPLERS[kind]()
    expected = []
    for epoch in range(3):
        getattr(sampler, "set_epoch", int)(epoch)
        expected += np.ravel(list(sampler)).tolist()
    seen, _ = batches("run", lambda: Data(range(8), order=SAMPLERS[kind]()), [2, 5], duration="3ep")
    assert torch.cat(seen).tolist() == expected


@pytest.mark.parametrize("generator", [None, seeded()])
def test_one_sampler_object_resumes_exactly(generator):
    data = Data(range(8), order=torch_data.WeightedRandomSampler([1, 0] * 4, 12, generator=generator))
    whole = torch.cat(batches("whole", lambda: data, duration="3ep")[0])
    assert torch.equal(torch.cat(batches("broken", lambda: data, [4], duration="3ep")[0]), whole)
    assert not (whole % 2).any() and not torch.equal(whole[:12], whole[12:24])


def test_an_order_that_cannot_be_followed_is_refused():
    with pytest.raises(InputError, match="Give a sampler"):
        Data(range(8), order=iter(range(8)))
    with pytest.raises(InputError, match="batches of 2 or 3, but batch_size is 4"):
        batches("run", lambda: Data(range(8), order=torch_data.BatchSampler(range(8), 3, False)))
    with pytest.raises(InputError, match="dict of 'train', 'test'"):
        Data({"train": [1], "test": [2]})


@pytest.mark.parametrize(("val_collate", "expected"), [(None, [-1, -2]), (default_collate, [1, 2])])
def test_val_collate_serves_every_validation_set(val_collate, expected):
    data = Data(
        [3], {"a": [1], "b": [2]}, collate=lambda samples: -torch.tensor(samples), val_collate=val_collate
    )
    trained, evaluated = batches("run", lambda: data, duration=1)
    assert (torch.cat(trained).tolist(), torch.cat(evaluated).tolist()) == ([-3], expected)


class AtOnce(torch_data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return [index + 100 for index in indices]


class Negated(AtOnce):
    def __getitem__(self, index):
        return -index


class Delegating:
    def __init__(self):
        self.inner = AtOnce()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    __len__ = Negated.__len__
    __getitem__ = Negated.__getitem__


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (Subset(AtOnce(), range(4)), [100, 101, 102, 103]),
        (Negated(), [0, -1, -2, -3]),
        (Delegating(), [0, -1, -2, -3]),
        (Subset(Subset(Negated(), range(4)), [3, 2, 1, 0]), [-3, -2, -1, 0]),
        (StackDataset(Negated()), [0, -1, -2, -3]),
        (TensorDataset(torch.arange(4).to(torch.uint16)), [0, 1, 2, 3]),
    ],
)
def test_a_batched_fetch_is_used_only_where_it_knows_of_getitem(dataset, expected):
    (batch,), _ = batches("run", lambda: Data(dataset, order=range(4)), duration=1)
    assert (batch[0] if isinstance(batch, list) else batch).tolist() == expected


def test_tensors_that_a_hook_replaces_are_the_ones_trained_on():
    dataset = TensorDataset(torch.zeros(4))
    seen = []
    replace = Calls(after_epoch=lambda trainer: setattr(dataset, "tensors", (dataset.tensors[0] + 1,)))
    task = lambda model, batch: seen.append(batch[0][0].item()) or model.weight.sum()  # noqa: E731
    fit("run", nn.Linear(1, 1), Data(dataset), task, [replace], duration="3ep")
    assert seen == [0, 1, 2]


class Curriculum:
    def __len__(self):
        return 16

    def set_epoch(self, epoch):
        self.level = epoch + torch.rand(()).item() / 2

    def __getitem__(self, index):
        return self.level


class Forwarding(Subset):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Forwarding(dataset, range(4))])
def test_evaluating_on_the_training_set_leaves_its_curriculum(wrap):
    def data():
        dataset = Curriculum()
        return Data(dataset, {"train": wrap(dataset)})

    whole = torch.stack(batches("whole", data, duration=12, eval={"every": 5})[0])
    assert whole[:, 0].long().tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert torch.equal(torch.stack(batches("broken", data, [5, 6], duration=12, eval={"every": 5})[0]), whole)


def test_evaluating_on_the_training_stream_leaves_its_position():
    def data():
        stream = mine.StatefulStream(16)
        return Data(stream, {"train": stream})

    trained, evaluated = batches("run", data, [3], duration=6, eval={"every": 2})
    assert torch.cat([batch["index"] for batch in trained]).tolist() == [*range(16), *range(8)]
    assert torch.cat([batch["index"] for batch in evaluated]).tolist() == [*range(16)] * 3


class Corrupt(mine.Points):
    def __getitem__(self, index):
        if index == 13:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_sample_is_named_under_the_users_traceback(workers):
    with pytest.raises(OSError, match="truncated") as caught:
        fit("run", data=Data(Corrupt(20)), workers=workers)
    text = "".join(traceback.format_exception(caught.value))
    assert "sample 13 of the train dataset" in text and 'raise OSError("image' in text


def test_samples_that_do_not_stack_are_named_with_the_cure():
    with pytest.raises(RuntimeError, match=r"(?s)Data\(collate=.*samples 1, 0 of the train"):
        batches("run", lambda: Data([torch.ones(1), torch.ones(2)], order=[1, 0]))


def test_one_sample_under_batch_norm_names_drop_last():
    given = {"data": mine.data(size=57), "batch_size": 16, "micro_batch_size": 8}
    with pytest.raises(InputError, match="drop_last=true"):
        fit("run", net(batch_norm=True), **given)
    assert fit("cured", net(batch_norm=True), drop_last=True, **given).state.step == 10


class Unsplit(torch_data.IterableDataset):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        for index in torch.randperm(40) if self.shuffle else range(40):
            yield {"id": int(index), "augmented": torch.rand(2) * self.shuffle}


@pytest.mark.parametrize("stream", [Unsplit(False), Unsplit(True)])
def test_a_stream_that_repeats_across_workers_is_refused(stream, capsys):
    given = {"workers": 2, "duration": "1ep", "batch_size": 8}
    batches("split", lambda: Data(mine.Stream(40)), **given)
    assert "repeat" not in capsys.readouterr().err
    with pytest.raises(InputError, match="several workers read the same"):
        batches("run", lambda: Data(stream), **given)


GATHERING = """
import torch, mine
import torch.distributed as dist
from torch.distributed.nn import all_gather
from onward import Data

def task(model, batch):
    own = model(batch["x"])
    return (own @ torch.cat(all_gather(own)).T).logsumexp(1).mean()

def padded(model, batch):
    own = model(batch["x"])
    return (own @ torch.cat(all_gather(torch.cat([own, own.new_zeros(8 - len(own), 3)]))).T).logsumexp(1).mean()

class Same(mine.Stream):
    def indices(self):
        return range(len(self.points))

def same():
    return Data(Same(16))

def sharded():
    points = mine.Points(16)
    return Data(points, order=torch.utils.data.DistributedSampler(points, 2, int(mine.os.environ["RANK"])))
"""


def errors(results):
    return "".join(result.err for result in results)


def test_a_loss_that_gathers_uneven_micro_batches_is_refused_with_the_cure(project):
    (project / "more.py").write_text(GATHERING)
    words = ["task._target_=more.task", "batch_size=16", "duration=2", "+data.size=32", "+data.val=28"]
    said = errors(project.ranks(2, "run", *words, code=2))
    assert "8, 4 samples" in said and "val a multiple of batch_size (16)" in said and "Traceback" not in said


@pytest.mark.slow
def test_a_loss_that_gathers_trains_once_it_is_cured(project):
    (project / "more.py").write_text(GATHERING)
    words = ["batch_size=16", "duration=4", "+data.size=44"]
    short = project.ranks(2, "short", "task._target_=more.task", *words, "+data.val=32", code=2)
    assert "drop_last=true" in errors(short)
    project.ranks(2, "dropped", "task._target_=more.task", *words, "+data.val=32", "drop_last=true")
    words += ["task._target_=more.padded", "+data.val=28"]
    project.ranks(2, "padded", *words)
    project.ranks(2, "sharded", *words, "strategy=fsdp", "memory.blocks=blocks.*")
    assert_same(project / "sharded", project / "padded", 1e-5)


@pytest.mark.slow
def test_data_that_ignores_or_repeats_the_split_over_ranks_is_refused(project):
    (project / "more.py").write_text(GATHERING)
    same = project.ranks(2, "same", "data._target_=more.same", code=2)
    assert "several ranks read the same" in errors(same)
    first, _ = project.ranks(2, "own", "+data.kind=stream")
    assert "read the same" not in first.err
    assert "num_replicas=1" in errors(project.ranks(2, "sharded", "data._target_=more.sharded", code=2))
