"""Test scores and predictions in a script, against the model itself."""

import json
import signal
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

import onward
from onward import Data, InputError, Trainer
from onward.hooks.ema import EMA
from onward.run import predictions
from support import assert_same, curves, record, weights
from support.project import mine
from support.training import DEFAULTS, Calls, fit, interrupt, net, paused

OFTEN = {"eval": {"every": 2}}


def data(**options):
    return Data(mine.Points(22), mine.Points(5, 1), **{"test": mine.Points(7, 2), **options})


def ruin_after(step):
    """So that the best checkpoint is not the last."""
    return Calls(
        after_step=lambda trainer: trainer.state.step > step and trainer.model.head.bias.data.add_(3)
    )


def scored(run, which="best"):
    model = net().eval()
    model.load_state_dict(onward.Run(run).weights(which))
    return model


def loss_of(model, *sets):
    loss = mine.task(model, default_collate([sample for each in sets for sample in each]))
    return float(loss.total.detach() / loss.count)


class Predicting:
    __call__ = staticmethod(mine.task)

    def __init__(self, predict=lambda model, batch: {"y": model(batch["x"])}):
        self.predict = predict


@pytest.mark.parametrize("averaged", [False, True])
def test_the_test_set_scores_the_best_checkpoint_and_changes_nothing_else(averaged):
    def hooks():
        return [ruin_after(6), *[EMA(0.5)] * averaged]

    sets = {"a": mine.Points(7, 2), "b": mine.Points(3, 3)}
    trainer = fit("run", data=data(test=sets), hooks=hooks(), **OFTEN)
    fit("without", data=data(test=None), hooks=hooks(), **OFTEN)
    assert record("run")["best"] == record("without")["best"]
    assert record("run")["best"]["step"] == 6
    found = curves("run")
    assert found["test/a/loss"] == {10: pytest.approx(loss_of(scored("run"), sets["a"]))}
    assert found["test/loss"] == {10: pytest.approx(loss_of(scored("run"), *sets.values()))}
    assert {name: each for name, each in found.items() if not name.startswith("test/")} == curves("without")
    torch.testing.assert_close(dict(trainer.model.state_dict()), weights("without"), rtol=0, atol=0)
    assert trainer.evaluate("test") == {
        name: each[10] for name, each in found.items() if name.startswith("test/")
    }
    assert trainer.evaluate("val", "latest")["val/loss"] == found["val/loss"][10]
    assert trainer.evaluate()["val/loss"] == found["val/loss"][6]
    torch.testing.assert_close(dict(trainer.model.state_dict()), weights("without"), rtol=0, atol=0)


def test_a_signal_during_the_test_leaves_no_trace():
    class Interrupting(mine.Points):
        def __getitem__(self, index):
            if index == 5 and mine.once("test"):
                interrupt()
            return super().__getitem__(index)

    fit("unbroken", data=data(), hooks=[ruin_after(6)], **OFTEN)
    with paused():
        fit("run", data=data(test=Interrupting(7, 2)), hooks=[ruin_after(6)], **OFTEN)
    assert record("run")["status"] == "paused"
    fit("run", data=data(test=Interrupting(7, 2)), hooks=[ruin_after(6)], **OFTEN)
    assert_same("run", "unbroken")


def test_val_collate_serves_the_test_set_which_eval_batches_does_not_shorten():
    def doubled(samples):
        return {**(batch := default_collate(samples)), "y": 2 * batch["y"]}

    fit("run", data=data(val_collate=doubled), eval={"batches": 1})
    loss = mine.task(scored("run"), doubled([mine.Points(7, 2)[index] for index in range(7)]))
    assert curves("run")["test/loss"][10] == pytest.approx(float(loss.total.detach() / loss.count))


def test_a_new_trainer_predicts_from_a_finished_run_in_order():
    fit("run", data=data(), hooks=[ruin_after(6)], **OFTEN)
    trainer = Trainer(net(), data(), Predicting(), **DEFAULTS, micro_batch_size=3, run={"dir": "run"})
    rows = trainer.predict()
    assert [row["index"] for row in rows] == list(range(7))
    torch.testing.assert_close(torch.tensor([row["y"] for row in rows]), scored("run")(mine.Points(7, 2).x))
    rows = trainer.predict("train", "latest")
    torch.testing.assert_close(
        torch.tensor([row["y"] for row in rows]), scored("run", "latest")(mine.Points(22).x)
    )
    trainer.predict("train", "latest", out="out/rows.parquet")
    assert [each.tolist() for each in pd.read_parquet("out/rows.parquet")["y"]] == [row["y"] for row in rows]
    with pytest.raises(InputError, match="Did you mean test"):
        trainer.predict("tset")


@pytest.mark.parametrize("test", [mine.Points(7, 2), mine.Stream(7, 2), TensorDataset(mine.Points(7, 2).x)])
def test_without_predict_the_column_is_the_models_output(test):
    trainer = fit("run", data=Data(mine.Points(8)), duration=2, workers=2 * isinstance(test, mine.Stream))
    trainer.data.test = test
    outputs = torch.tensor([row["output"] for row in trainer.predict()])
    torch.testing.assert_close(outputs, scored("run")(mine.Points(7, 2).x))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            lambda model, batch: (model(batch["x"]) - model(batch["x"] + 1)).square().mean(),
            "2 times.*def predict",
        ),
        (Predicting(lambda model, batch: {"mean": model(batch["x"]).mean()}), r"mean has the shape \[\]"),
        (Predicting(lambda model, batch: {"index": batch["index"] + 1}), "another name"),
        (Predicting(lambda model, batch: {"thing": [object() for _ in batch["x"]]}), "a object"),
    ],
)
def test_a_prediction_that_is_not_clear_is_refused_and_the_file_stays(task, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text("earlier")
    with pytest.raises(InputError, match=f"(?s){message}"):
        fit("run", data=data(), task=task, duration=1).predict(out="rows.jsonl")
    assert [path.read_text() for path in tmp_path.glob("*rows*")] == ["earlier"]


def test_a_signal_leaves_no_file(tmp_path):
    trainer = fit(
        "run", data=data(), task=Predicting(lambda _, batch: interrupt() or {"x": batch["x"]}), duration=1
    )
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        trainer.predict(out="rows.jsonl")
    assert not list(tmp_path.glob("*rows*"))


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.PARQUET"])
def test_a_file_is_written_in_memory_that_does_not_grow(tmp_path, name, monkeypatch):
    import pyarrow

    monkeypatch.setattr(predictions, "_GROUP_TABLES", 20)
    held = []

    def batches(count):
        for start in range(0, 8 * count, 8):
            held.append(tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes())
            yield {
                "index": np.arange(start, start + 8),
                "text": ["=é\n" * 500] * 8,
                "x": np.full((8, 2, 2), np.nan),
            }

    predictions.write(tmp_path / name, batches(1))
    tracemalloc.start()
    predictions.write(tmp_path / name, batches(400))
    tracemalloc.stop()
    assert max(held[300:]) - max(held[:100]) < 400_000  # those rows have 4.8 MB
    if name.endswith("jsonl"):
        rows = [
            json.loads(line, parse_constant=pytest.fail)
            for line in (tmp_path / name).read_text().splitlines()
        ]
    else:
        rows = pd.read_parquet(tmp_path / name).to_dict("records")
    assert [row["index"] for row in rows] == list(range(3200))
    assert rows[-1]["text"] == "=é\n" * 500
