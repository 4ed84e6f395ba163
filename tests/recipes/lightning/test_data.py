"""A data module gives Onward the batches that it gives Lightning's own Trainer."""

import random

import pytest
import torch
from torch import nn
from torch.utils import data as td
from torch.utils.data import DataLoader

import onward
from onward import InputError

pytestmark = pytest.mark.slow

ROWS = td.TensorDataset(torch.arange(22))


@pytest.fixture
def pl(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return pytest.importorskip("lightning.pytorch")


def load(source):
    from onward.recipes.lightning import data

    return data.load(source)


def module_of(pl, **loaders):
    methods = {f"{stage}_dataloader": lambda self, make=make: make() for stage, make in loaders.items()}
    return type("Rows", (pl.LightningDataModule,), methods)()


def lightnings_batches(pl, source):
    seen = []

    class Recorder(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch[0].tolist())
            return self.weight**2

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            seen.append(batch[0].tolist())

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    validates = type(source).val_dataloader is not pl.LightningDataModule.val_dataloader
    trainer = pl.Trainer(max_epochs=3, num_sanity_val_steps=0, limit_val_batches=float(validates), **quiet)
    trainer.fit(Recorder(), source)
    if type(source).test_dataloader is not pl.LightningDataModule.test_dataloader:
        trainer.test(Recorder(), source)
    return seen


def trainer_of(source, seen):
    def task(model, batch):
        seen.append(batch[0].tolist())
        return model.weight.square().sum()

    task.predict = lambda model, batch: {"row": batch[0]}
    loaders = load(source)
    settings = {"batch_size": loaders.batch_size, "drop_last": loaders.drop_last, "duration": "3ep"}
    settings |= {"eval": {"every": "1ep", "check": False}, "run": {"dir": "run"}, "mlflow": {"live": False}}
    return onward.Trainer(nn.Linear(1, 1), loaders.data, task, **settings)


def onwards_batches(source):
    trainer_of(source, seen := []).fit()
    return seen


def seeded():
    return torch.Generator().manual_seed(3)


def negated(samples):
    return [-torch.stack([sample[0] for sample in samples])]


class Threes:
    """A batch sampler that keeps a generator, and whose `batch_size` is not that of its batches."""

    batch_size = 1

    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            yield self.random.sample(range(22), 3)


class Stream(td.IterableDataset):
    def __iter__(self):
        return iter(ROWS[index] for index in range(22))


TRAINING = {
    "in order": lambda: DataLoader(ROWS, 4),
    "drop_last": lambda: DataLoader(ROWS, 4, drop_last=True, collate_fn=negated),
    "generator": lambda: DataLoader(ROWS, 4, shuffle=True, generator=seeded()),
    "generator, whole batches": lambda: DataLoader(ROWS, 11, shuffle=True, generator=seeded()),
    "generator, drop_last": lambda: DataLoader(ROWS, 4, shuffle=True, generator=seeded(), drop_last=True),
    "weighted": lambda: DataLoader(ROWS, 4, sampler=td.WeightedRandomSampler(range(22), 9, True, seeded())),
    "subset": lambda: DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler(range(5, 15), seeded())),
    "list": lambda: DataLoader(ROWS, 2, sampler=[5, 3, 3, 9, 1]),
    "distributed": lambda: DataLoader(ROWS, 4, sampler=td.DistributedSampler(ROWS, 1, 0, seed=5)),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=Threes()),
    "batched already": lambda: DataLoader(td.TensorDataset(torch.arange(12).view(4, 3)), None),
    "stream": lambda: DataLoader(Stream(), 4, drop_last=True),
}


@pytest.mark.parametrize("make", TRAINING.values(), ids=TRAINING)
def test_training_batches_are_lightnings(pl, make):
    expected = lightnings_batches(pl, module_of(pl, train=make))
    assert onwards_batches(module_of(pl, train=make)) == expected


def test_each_held_out_loader_keeps_its_size_sampler_and_collate(pl):
    loaders = {
        "train": lambda: DataLoader(ROWS, 8, collate_fn=negated),
        "val": lambda: [DataLoader(ROWS, 5, drop_last=True), DataLoader(ROWS, 2, sampler=[7, 1, 4])],
        "test": lambda: {"b": DataLoader(ROWS, 20, collate_fn=negated), "a": DataLoader(Stream(), 9)},
    }
    expected = lightnings_batches(pl, module_of(pl, **loaders))
    assert onwards_batches(module_of(pl, **loaders)) == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_shuffle_differs_by_epoch_and_repeats_no_sample(pl, drop_last):
    source = module_of(pl, train=lambda: DataLoader(ROWS, 12, shuffle=True, drop_last=drop_last))
    seen = [row for batch in onwards_batches(source) for row in batch]
    length = 12 if drop_last else 22
    epochs = [tuple(seen[start : start + length]) for start in range(0, len(seen), length)]
    assert len(set(epochs)) == 3
    assert [len(set(epoch)) for epoch in epochs] == [length] * 3


def splitting(pl, draws=0):
    class Splitting(pl.LightningDataModule):
        def prepare_data(self):
            torch.rand(draws)

        def setup(self, stage):
            self.sign = 1 if stage == "fit" else -1
            self.parts = td.random_split(ROWS, [14, 8])
            if stage == "predict":
                self.new = td.TensorDataset(torch.tensor([100, 101, 102]))

        def collate(self, samples):
            return [self.sign * torch.stack([sample[0] for sample in samples])]

        def train_dataloader(self):
            return DataLoader(self.parts[0], 14, collate_fn=self.collate)

        def test_dataloader(self):
            return DataLoader(self.parts[1], 8, collate_fn=self.collate)

        def predict_dataloader(self):
            return DataLoader(self.new, 2)

    return Splitting()


def test_a_later_setup_neither_splits_anew_nor_changes_training(pl):
    trained, *_, tested = onwards_batches(splitting(pl))
    assert sorted(trained + [-row for row in tested]) == list(range(22))


def test_the_split_is_the_same_whether_or_not_prepare_data_had_work(pl):
    splits = []
    for draws in (0, 5):
        torch.manual_seed(0)
        splits.append(load(splitting(pl, draws)).data.train.indices)
    assert splits[0] == splits[1]


def test_the_predict_loader_is_built_only_for_a_prediction(pl):
    trainer = trainer_of(source := splitting(pl), [])
    trainer.fit()
    assert not hasattr(source, "new")
    assert [row["row"] for row in trainer.predict()] == [100, 101, 102]
    assert len(trainer.predict("test")) == 8


def test_a_set_keeps_its_loaders_index_when_it_is_read_alone(pl):
    class Places(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight**2

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("place", float(dataloader_idx), add_dataloader_idx=dataloader_idx == 0)

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return [[dataloader_idx, batch_idx]] * len(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    two = [ROWS, td.Subset(ROWS, [0])]
    source = pl.LightningDataModule.from_datasets(ROWS, two, predict_dataset=two, batch_size=20)
    trainer = onward.Trainer(Places(), source, duration=1, run={"dir": "run"}, mlflow={"live": False})
    trainer.fit()
    assert trainer.evaluate("val/1")["place"] == 1
    assert [row["output"] for row in trainer.predict()] == [[0, 0]] * 20 + [[0, 1]] * 2 + [[1, 0]]


def test_a_module_without_predict_step_predicts_on_labelled_batches(pl):
    class Doubling(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return x.float() * self.weight

        def training_step(self, batch):
            return self(batch[0]).sum()

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    labelled = td.TensorDataset(torch.arange(3), torch.ones(3))
    source = pl.LightningDataModule.from_datasets(labelled, test_dataset=labelled)
    trainer = onward.Trainer(Doubling(), source, duration=1, run={"dir": "run"}, mlflow={"live": False})
    trainer.fit()
    assert [row["output"] for row in trainer.predict()] == [0, 2, 4]


class Prefetching(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def seed_worker(worker):
    random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "Rows has no train_dataloader"),
        (lambda: {"a": DataLoader(ROWS), "b": DataLoader(ROWS)}, "train_dataloader gives a dict.*Mixture"),
        (lambda: Prefetching(ROWS), "Prefetching with its own __iter__"),
        (lambda: DataLoader(ROWS, num_workers=1, worker_init_fn=print), "worker_init_fn"),
        (lambda: DataLoader(ROWS, batch_sampler=[[0], [1, 2], [3]]), "list of train_dataloader.*of 2"),
        (lambda: DataLoader(ROWS, None, sampler=Threes()), "Threes of train_dataloader"),
    ],
)
def test_a_loader_that_cannot_be_followed_is_refused_by_name(pl, make, message):
    with pytest.raises(InputError, match=message):
        onwards_batches(module_of(pl, train=make))


def test_workers_that_are_only_seeded_are_taken_over(pl):
    source = module_of(pl, train=lambda: DataLoader(ROWS, num_workers=2, worker_init_fn=seed_worker))
    assert load(source).workers == 2
