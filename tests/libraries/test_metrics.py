"""torchmetrics as its users call it, against its own plain loop."""

import pytest
import torch
from torch import nn

from onward import Data, InputError, Loss
from support import assert_same, curves
from support.training import fit, pause_at, paused

torchmetrics = pytest.importorskip("torchmetrics")

JOB = """
import torch
import torchmetrics as tm
from onward import Data, Loss

def metrics():
    kind = {"task": "multiclass", "num_classes": 3}
    members = [tm.Accuracy(**kind), tm.F1Score(**kind, average="macro"), tm.AUROC(**kind)]
    return tm.MetricCollection(members), tm.Recall(**kind, average=None)

def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)

def data():
    x = torch.randn(61, 4, generator=torch.Generator().manual_seed(1))
    y = x[:, :3].argmax(1)
    train, val = (torch.utils.data.TensorDataset(x[part], y[part]) for part in (slice(41), slice(41, None)))
    return Data(train, val, order=lambda epoch, generator: range(41))

class Task(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.all, self.recall = metrics()

    def forward(self, model, batch):
        x, y = batch
        logits = model(x)
        found = {"all": (self.all, logits, y), "recall": (self.recall, logits, y)}
        return Loss.mean(torch.nn.functional.cross_entropy(logits, y), len(y), found)
"""
job = {}
exec(JOB, job)
SETTINGS = {"batch_size": 8, "lr": 0.5, "duration": 8, "clip_norm": None, "scheduler": "constant"}
WORDS = [
    *(f"{key}={'null' if value is None else value}" for key, value in SETTINGS.items()),
    *["model._target_=job.model", "data._target_=job.data", "task._target_=job.Task"],
    *["optimizer._target_=torch.optim.SGD", "log.every=4", "eval.every=3"],
]

pytestmark = pytest.mark.filterwarnings("ignore:No (posi|nega)tive samples")


def train(run, *hooks, task=None):
    more = {"optimizer": torch.optim.SGD, "log": {"every": 4}, "eval": {"every": 3}, "micro_batch_size": 3}
    fit(run, job["model"](), job["data"](), task or job["Task"](), hooks, **SETTINGS, **more)


def assert_equals_the_plain_loop(run):
    model, data = job["model"](), job["data"]()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    objects = {"train": job["metrics"](), "val": job["metrics"]()}
    expected = {}

    def record(split, step):
        every, recall = objects[split]
        values = {f"all/{name}": value for name, value in every.compute().items()}
        values.update({f"recall/{index}": value for index, value in enumerate(recall.compute())})
        for name, value in values.items():
            expected.setdefault(f"{split}/{name}", {})[step] = value.item()
        every.reset()
        recall.reset()

    batches = list(torch.utils.data.DataLoader(data.train, 8)) * 2
    for step, (x, y) in enumerate(batches[:8], 1):
        logits = model(x)
        for metric in objects["train"]:
            metric.update(logits.detach(), y)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
        if step % 4 == 0:
            record("train", step)
        if step in (3, 6, 8):
            for metric in objects["val"]:
                metric.update(model(data.val[:][0]).detach(), data.val[:][1])
            record("val", step)
    found = curves(run)
    assert len(expected) == 12
    for name, points in expected.items():
        assert found[name] == pytest.approx(points, abs=1e-6), name


def test_curves_equal_the_plain_loops_and_survive_a_pause_at_every_step():
    train("unbroken")
    assert_equals_the_plain_loop("unbroken")
    for step in range(1, 9):
        with paused():
            train("broken", pause_at(step))
    train("broken")
    assert_same("broken", "unbroken")


@pytest.mark.slow
def test_two_ranks_equal_the_plain_loop_through_a_pause(project):
    (project / "job.py").write_text(JOB)
    for code in (143, 0):  # the sixth batch has one sample, and so none for rank 1
        project.ranks(2, "run", *WORDS, "hooks.trouble.at.step6=TERM", code=code)
    assert_equals_the_plain_loop(project / "run")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_drill_passes(project):
    (project / "job.py").write_text(JOB)
    assert "The runs match" in project.onward("drill", "experiment=tiny", *WORDS).out


def with_metric(metric, arguments, when=lambda: True):
    def task(model, batch):
        logits = model(batch[0])
        found = {"mine": (metric, *arguments(logits, batch[1]))} if when() else {}
        return Loss.mean(nn.functional.cross_entropy(logits, batch[1]), len(logits), found)

    return task


def test_an_object_that_the_task_stops_returning_keeps_its_point_through_a_pause():
    metric = torchmetrics.SumMetric()
    with paused():
        train("run", pause_at(1), task=with_metric(metric, lambda _, y: [y]))
    train("run", task=with_metric(metric, None, when=lambda: False))
    assert curves("run")["train/mine"] == {4: job["data"]().train[:8][1].sum()}


def test_a_dropped_batch_counts_for_nothing():
    metric = torchmetrics.SumMetric()

    def task(model, batch):
        factor = torch.nan if batch[0, 0] == 2 else 1.0
        return Loss(model(batch).sum() * factor, 1, {"seen": (metric, batch)})

    data = Data(torch.arange(4.0)[:, None], order=lambda epoch, generator: range(4))
    fit("run", nn.Linear(1, 1), data, task, batch_size=1, duration=3, log={"every": 3})
    assert curves("run")["train/seen"] == {3: 0 + 1 + 3}


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("kind", ["ROC", "PrecisionRecallCurve"])
def test_a_curve_is_refused(kind, collected):
    metric = getattr(torchmetrics, kind)(task="multiclass", num_classes=3)
    metric = torchmetrics.MetricCollection([metric]) if collected else metric
    with pytest.raises(InputError, match=r"mine has a .*, which gives a curve.*trainer\.log"):
        train("run", task=with_metric(metric, lambda *both: both))


def test_a_result_with_very_many_values_is_refused():
    with pytest.raises(InputError, match="over 1,000 values"):
        train("run", task=with_metric(torchmetrics.CatMetric(), lambda *_: [torch.ones(500)]))


def test_an_interval_too_short_for_the_metric_gets_a_warning(capsys):
    metric = torchmetrics.R2Score()
    data = Data(torch.rand(4, 1))
    task = lambda model, x: Loss(model(x).sum(), 1, {"r2": (metric, model(x), x)})  # noqa: E731
    fit("run", nn.Linear(1, 1), data, task, batch_size=1, duration=3)
    assert capsys.readouterr().err.count("train/r2 has no value") == 1
