"""Changed data is refused whatever holds it, and unchanged data never is."""

import random
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from onward import Data, InputError
from onward.data.fingerprint import Fingerprint
from onward.parallel.ranks import Ranks
from support.training import Calls, fit, pause_at, paused


class Reading:
    """Its samples are `read(self, index)`."""

    def __init__(self, read, size=12, **attributes):
        vars(self).update(attributes, read=read, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(self, index)


class Fold(torch.utils.data.Dataset):
    def __init__(self, fold):
        self.x, self.fold = torch.arange(48.0).view(24, 2), fold

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.x[2 * index + self.fold]


def files(version):
    for index in range(12):
        Image.new("L", (4, 4), index + version * (index == 7)).save(f"{index}.png")
    return [f"{index}.png" for index in range(12)]


def database(version):
    connection = sqlite3.connect(":memory:")
    return Reading(lambda self, index: connection.execute("select ? + ?", (index, version)).fetchone())


def augmented(self, index):
    return torch.tensor(np.array(Image.open(self.paths[index]))) + torch.rand(4, 4) + random.random()


HOLDERS = {
    "objects": lambda version: [
        SimpleNamespace(edges=torch.tensor([[0, index + version]])) for index in range(12)
    ],
    "table": lambda version: Reading(
        lambda self, index: self.table.iloc[index],
        table=pd.DataFrame({"a": np.arange(12.0) + version, "b": "x"}),
    ),
    "files": lambda version: Reading(lambda self, index: Image.open(self.paths[index]), paths=files(version)),
    "files for collate to read": files,
    "augmented files": lambda version: Reading(augmented, paths=files(version)),
    "labels beside an unseeded augmentation": lambda version: Reading(
        lambda self, index: (self.rng.random(3), index + version), rng=np.random.default_rng()
    ),
    "sparse": lambda version: [torch.eye(3).roll(version, 0).to_sparse()] * 12,
    "database": database,
    "fold": Fold,
}


def resume(before, after):
    saved = Fingerprint({"train": before()}, Ranks()).state_dict()
    Fingerprint({"train": after()}, Ranks()).load_state_dict(saved)


@pytest.mark.parametrize("kind", HOLDERS)
def test_other_data_of_the_same_length_is_refused(kind):
    resume(lambda: HOLDERS[kind](0), lambda: HOLDERS[kind](0))
    with pytest.raises(InputError, match="data has changed"):
        resume(lambda: HOLDERS[kind](0), lambda: HOLDERS[kind](1))


@pytest.mark.parametrize("chance", [0.01, 0.1, 0.5, 0.9])
def test_an_occasional_augmentation_from_an_own_generator_is_no_change(chance):
    def dataset(seed):
        return Reading(lambda self, index: index + (self.rng.random() < chance), 4, rng=random.Random(seed))

    for seed in range(40):
        resume(lambda: dataset(seed), lambda: dataset(-1 - seed))  # noqa: B023


@pytest.mark.parametrize("name", ["pid", "num_workers", "world_size", "n_cpus", "created_at"])
def test_a_number_that_describes_the_process_or_is_new_is_no_change(name):
    def dataset(**numbers):
        fold = Fold(0)
        vars(fold).update(numbers)
        return fold

    resume(lambda: dataset(**{name: 1}), lambda: dataset(**{name: 2}))
    resume(dataset, lambda: dataset(classes=2))


def test_another_processors_rounding_is_no_change():
    x = torch.randn(12, 1000)
    resume(
        lambda: Reading(lambda _, index: x[index]), lambda: Reading(lambda _, index: x[index].nextafter(x[0]))
    )


def test_a_mended_sample_is_no_change():
    resume(lambda: Reading(lambda _, index: index // (index != 5)), lambda: Reading(lambda _, index: index))


def test_a_fingerprint_without_samples_is_accepted():
    Fingerprint({"train": database(0)}, Ranks()).load_state_dict({"length of train": "12"})


def test_sampling_leaves_the_datasets_generators_and_caches():
    def read(self, index):
        return self.cache.setdefault(index, self.transform.rng.random())

    class Transform:
        rng = None

    dataset = Reading(read, cache={}, transform=Transform())
    dataset.transform.rng = random.Random(0)
    Fingerprint({"train": dataset}, Ranks())
    assert not dataset.cache and dataset[0] == random.Random(0).random()


def train(dataset, *hooks):
    data = Data(dataset, collate=len)
    return fit("run", nn.Linear(1, 1), data, lambda model, batch: model.weight.sum(), hooks)


def test_a_run_refuses_changed_files_and_takes_them_back():
    with paused():
        train(HOLDERS["files"](0), pause_at(2))
    with pytest.raises(InputError, match=r"samples of train \(sample 7\)"):
        train(HOLDERS["files"](1))
    assert train(HOLDERS["files"](0)).state.step == 10


def test_what_a_hook_does_to_the_dataset_is_no_change():
    def dataset():
        return Reading(lambda self, index: index * self.scale, scale=1)

    used = dataset()
    with paused():
        train(used, Calls(after_epoch=lambda trainer: setattr(used, "scale", 2)), pause_at(4))
    with paused():
        train(used, pause_at(5))
    assert train(dataset()).state.step == 10


def test_a_streams_long_list_of_files_is_covered():
    class Shards:
        def __init__(self, content):
            self.paths = [Path(f"{index}.txt") for index in range(100)]
            for path in self.paths:
                path.write_text(content)

    with pytest.raises(InputError, match=r"content of train\.paths"):
        resume(lambda: Shards("a"), lambda: Shards("b"))
