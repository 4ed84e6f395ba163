"""torch_geometric and datasets as their users call them, against their own loaders in a plain loop."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import Data, InputError
from support import ROOT, assert_same, curves, weights
from support.training import fit, pause_at, paused

pytestmark = pytest.mark.slow
datasets = pytest.importorskip("datasets")
geometric = pytest.importorskip("torch_geometric")

JOBS = """
import os
import torch
from torch import nn
from onward import Data

def graphs(seed=0):
    from torch_geometric.data import Data as Graph
    torch.manual_seed(seed)
    return [
        Graph(x=torch.randn(size, 3), edge_index=torch.randint(size, (2, 9)), y=torch.randn(1, 1))
        for size in [4, 5, 6] * 6
    ]

def graph_data():
    from torch_geometric.data import Batch
    return Data(graphs(), graphs(1), collate=Batch.from_data_list)

class GraphNet(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv, MeanAggregation
        super().__init__()
        self.conv, self.pool, self.head = GCNConv(3, 8), MeanAggregation(), nn.Linear(8, 1)

    def forward(self, batch):
        return self.head(self.pool(self.conv(batch.x, batch.edge_index).tanh(), batch.batch))

def graph_task(model, batch):
    return nn.functional.mse_loss(model(batch), batch.y)

def table(seed=0, size=48):
    import datasets
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return datasets.Dataset.from_dict({"id": range(size), "x": x.tolist(), "y": x.sum(1, True).tolist()})

def table_data():
    parts = table().with_format("torch").train_test_split(8, seed=0)
    return Data(parts["train"], parts["test"])

def stream_data(how="shuffled"):
    from datasets.distributed import split_dataset_by_node
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rows = table().to_iterable_dataset(4).with_format("torch")
    train = {
        "shuffled": lambda: rows.shuffle(seed=0, buffer_size=16),
        "plain": lambda: rows,
        "by_node": lambda: split_dataset_by_node(rows, rank, ranks),
        "by_shard": lambda: rows.shard(ranks, rank),
    }[how]()
    return Data(train, table(1, 9).to_iterable_dataset().with_format("torch"))

def linear():
    return nn.Linear(3, 1)

def row_task(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])

def noting_task(model, batch):
    if model.training:
        with open(f"rows_{os.environ['RANK']}.txt", "a") as file:
            print(*batch["id"].tolist(), file=file)
    return row_task(model, batch)
"""
jobs = type("Jobs", (), {})()
exec(JOBS, vars(jobs))

PLAIN = {
    "optimizer": partial(torch.optim.SGD, momentum=0.9),
    "scheduler": "constant",
    "clip_norm": None,
    "duration": "2ep",
    "eval": {"every": 3},
}


def seeded(build):
    torch.manual_seed(0)
    return build()


def assert_trains_as(loader, build, data, task, pauses, **settings):
    """`loader` is the library's own, for two epochs of a plain loop. `data` builds the data for each attempt."""
    model = seeded(build)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    for epoch in range(2):
        getattr(loader.dataset, "set_epoch", int)(epoch)
        for batch in loader:
            optimizer.zero_grad()
            task(model, batch).backward()
            optimizer.step()
    for step in pauses:
        with paused():
            fit("run", seeded(build), data(), task, [pause_at(step)], **PLAIN, **settings)
    fit("run", seeded(build), data(), task, **PLAIN, **settings)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()), rtol=0, atol=1e-6)


def shuffling(dataset):
    return torch.utils.data.RandomSampler(dataset, generator=torch.Generator().manual_seed(1))


class InMemory(geometric.data.InMemoryDataset):
    def __init__(self, graphs):
        super().__init__(transform=geometric.transforms.AddSelfLoops())
        self.data, self.slices = self.collate(graphs)


@pytest.mark.parametrize("hold", [list, lambda graphs: InMemory(graphs)[2:]], ids=["list", "in memory"])
def test_graphs_train_as_under_their_own_loader(hold):
    def data(seed=0):
        graphs = hold(jobs.graphs(seed))
        return Data(graphs, graphs, collate=geometric.data.Batch.from_data_list, order=shuffling(graphs))

    loader = geometric.loader.DataLoader(data().train, 4, sampler=data().order)
    assert_trains_as(loader, jobs.GraphNet, data, jobs.graph_task, [2, 7])
    with paused():
        fit("other", jobs.GraphNet(), data(), jobs.graph_task, [pause_at(1)])
    with pytest.raises(InputError, match="data has changed"):
        fit("other", jobs.GraphNet(), data(seed=1), jobs.graph_task)


def test_a_table_trains_as_under_a_data_loader():
    def data():
        parts = jobs.table_data()
        return Data(parts.train, parts.val, order=shuffling(parts.train))

    assert_trains_as(
        DataLoader(data().train, 4, sampler=data().order), jobs.linear, data, jobs.row_task, [3, 14]
    )


STREAMS = {
    "plain": lambda rows: (rows, None),
    "shuffled": lambda rows: (rows.shuffle(seed=0, buffer_size=16), None),
    "take and skip": lambda rows: (rows.skip(8), rows.take(8)),
    "shuffled, then mapped": lambda rows: (rows.shuffle(seed=0).map(dict, batched=True, batch_size=5), rows),
    "mapped and filtered": lambda rows: (
        rows.map(dict, batched=True, batch_size=5).filter(lambda row: row["id"] % 3),
        rows,
    ),
    "interleaved": lambda rows: (datasets.interleave_datasets([rows.take(24), rows.skip(24)], seed=0), None),
}


def stream_data(kind, seed=0):
    pair = STREAMS[kind](jobs.table(seed).to_iterable_dataset(4))
    return Data(*(each and each.with_format("torch") for each in pair))


@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in STREAMS), ("shuffled", 2), ("plain", 2)]
)
def test_a_stream_trains_as_under_a_data_loader(kind, workers):
    loader = DataLoader(stream_data(kind).train, 4, num_workers=workers)
    assert_trains_as(
        loader, jobs.linear, lambda: stream_data(kind), jobs.row_task, [2, 5, 13], workers=workers
    )


@pytest.mark.parametrize(
    "data",
    [lambda seed: Data(jobs.table(seed).with_format("torch")), partial(stream_data, "shuffled")],
    ids=["table", "stream"],
)
def test_other_rows_are_refused(data):
    with paused():
        fit("run", jobs.linear(), data(0), jobs.row_task, [pause_at(1)])
    with pytest.raises(InputError, match="data has changed"):
        fit("run", jobs.linear(), data(1), jobs.row_task)


def test_a_shuffle_without_a_seed_is_refused():
    def data():
        return Data(jobs.table().to_iterable_dataset().shuffle().with_format("torch"))

    with pytest.raises(InputError, match=r"shuffled without a seed.*shuffle\(seed=0\)"):
        fit("run", jobs.linear(), data(), jobs.row_task)


def test_an_epoch_that_release_1_began_with_a_shuffles_state_is_replayed():
    fit("whole", seeded(jobs.linear), stream_data("shuffled"), jobs.row_task)
    with pytest.MonkeyPatch.context() as patch, paused():
        patch.setattr("onward.data.hf_streams.has_shuffle_buffer", lambda dataset: False)
        fit("run", seeded(jobs.linear), stream_data("shuffled"), jobs.row_task, [pause_at(2)])
    assert "examples_iterable" in Path("run/checkpoints/latest/state.rank0.json").read_text()
    fit("run", seeded(jobs.linear), stream_data("shuffled"), jobs.row_task)
    assert_same("run", "whole")


def job(project, model, data, task):
    (project / "jobs.py").write_text(JOBS)
    (project / "conf/model/mine.yaml").write_text(f"_target_: jobs.{model}")
    return [f"data._target_=jobs.{data}", f"task._target_=jobs.{task}"]


@pytest.mark.parametrize("how", ["shuffled", "plain", "by_node", "by_shard"])
def test_two_ranks_read_each_row_of_a_stream_once_through_a_pause(project, how):
    words = [*job(project, "linear", "stream_data", "noting_task"), f"+data.how={how}", "duration=1ep"]
    words.append("hooks.trouble.at={step3:TERM}")
    project.ranks(2, "run", *words, code=143)
    first, _ = project.ranks(2, "run", *words)
    rows = [int(row) for rank in range(2) for row in (project / f"rows_{rank}.txt").read_text().split()]
    assert sorted(rows) == list(range(48)) and "same" not in first.err


@pytest.mark.parametrize(
    "parts",
    [
        ("GraphNet", "graph_data", "graph_task"),
        ("linear", "table_data", "row_task"),
        ("linear", "stream_data", "row_task"),
    ],
    ids=["graphs", "table", "stream"],
)
@pytest.mark.exhaustive
def test_the_drill_passes(project, parts):
    project.onward("drill", "experiment=tiny", *job(project, *parts))


def run_example(name, monkeypatch, run, *hooks):
    trainer = onward.Trainer
    with monkeypatch.context() as patch:
        given = {"run": {"dir": run}, "mlflow": {"live": False}}
        patch.setattr(
            onward, "Trainer", lambda *parts, **settings: trainer(*parts, hooks, **settings | given)
        )
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["graph", "recurrent"])
def test_an_example_learns_and_is_exact_through_a_pause(name, monkeypatch):
    run_example(name, monkeypatch, "whole")
    with paused():
        run_example(name, monkeypatch, "broken", pause_at(43))
    run_example(name, monkeypatch, "broken")
    assert_same("broken", "whole")
    assert min(curves("whole")["val/loss"].values()) < 0.1  # guessing scores 0.5 or more
