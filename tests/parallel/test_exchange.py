"""What an update on several ranks costs in messages, and that nothing is lost for it."""

import json

import pytest

from support import assert_same, curves, record

COUNTED = ["task._target_=counting.Counting", "data={size:120,val:0}", "checkpoint.every=100", "hooks=[]"]


@pytest.mark.parametrize(
    ("words", "collectives"),
    [
        ([], 2),
        (["model._target_=counting.all_used"], 1),
        (["+hooks.looking._target_=counting.Looking"], 2),
        (["model._target_=counting.all_used", "hooks=[ema]"], 1),
        (["data.kind=stateful", "data.val=4", "eval.every=100", "batch_size=32"], 3),
    ],
    ids=["unused", "all used", "hook", "ema", "stream"],
)
def test_an_update_takes_few_collectives_and_no_pickle(project, words, collectives):
    project.ranks(2, "run", *COUNTED, "data.size=400", *words)
    for rank in range(2):
        counts = json.loads((project / f"counts_{rank}.json").read_text())
        assert (counts["collectives"], counts["pickled"]) == (collectives, 0)


def test_one_ranks_new_metric_signal_and_stop_reach_all_without_any_hook(project):
    (project / "more.py").write_text(
        """
import os, signal, mine, onward

class Task(onward.Hook):
    def before_fit(self, trainer):
        self.trainer = trainer

    def __call__(self, model, batch):
        loss = mine.task(model, batch)
        step, rank = self.trainer.state.step, self.trainer.rank
        if rank == 1 and step >= 2:
            loss.metrics[f"late_{step // 4}"] = (3.0 * step, 2)
        if rank == 1 and step == 2 and self.trainer.run_dir.name == "broken" and mine.once("signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        if rank == 1 and step == 6:
            self.trainer.stop("enough")
        return loss
"""
    )
    words = ["task._target_=more.Task", "hooks=[]", "data={size:120,val:0}", "log.every=1"]
    project.ranks(2, "unbroken", *words)
    project.ranks(2, "broken", *words, code=143)
    assert record(project / "broken")["step"] == 3
    project.ranks(2, "broken", *words)
    assert_same(project / "broken", project / "unbroken")
    assert (record(project / "broken")["step"], record(project / "broken")["stop_reason"]) == (7, "enough")
    assert curves(project / "broken")["train/late_0"] == {3: 3.0, 4: 4.5}
    assert curves(project / "broken")["train/late_1"] == {5: 6.0, 6: 7.5, 7: 9.0}


ONE_RANKS_HOOK = """
import os, signal, onward

class Last(onward.Hook):
    def __init__(self, does):
        self.does = does

    def before_step(self, trainer):
        assert trainer.state.step < 3, "a batch too many"

    def after_step(self, trainer):
        if trainer.state.step == 3 and trainer.rank == trainer.world_size - 1:
            if self.does == "stop":
                trainer.stop("enough")
            elif self.does == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                raise ZeroDivisionError
"""


@pytest.mark.parametrize(
    ("does", "count", "sockets", "code"),
    [("stop", 3, True, 0), ("stop", 2, False, 0), ("signal", 2, True, 143), ("raise", 2, True, 1)],
)
def test_what_one_ranks_hook_does_takes_effect_at_that_update(project, does, count, sockets, code):
    (project / "more.py").write_text(ONE_RANKS_HOOK)
    temporary = project / ("too long for a socket " * 6)
    temporary.mkdir()
    words = [f"+hooks.last={{_target_:more.Last,does:{does}}}", "data={size:120,val:0}", "log.every=1"]
    started = project.start_ranks(
        count,
        *("train", "experiment=tiny", "run.dir=run", "checkpoint.every=100", *words),
        env_of=lambda rank: {"TMPDIR": str(temporary)} if rank and not sockets else {},
    )
    first, *_ = [each.wait(code) for each in started]
    found = record(project / "run")
    if does == "raise":
        assert "ZeroDivisionError" in found["attempts"][0]["error"] and "a batch too many" not in first.text
    else:
        assert (found["step"], found["stop_reason"]) == (3, "enough" if does == "stop" else None)


def test_a_parameter_that_is_used_now_and_then_trains_as_on_one_rank(project):
    """The message goes with the gradients, and is sent again if one of them is zero."""
    (project / "more.py").write_text(
        """
import mine, onward

class Task(onward.Hook):
    def before_fit(self, trainer):
        self.state = trainer.state

    def __call__(self, model, batch):
        loss = mine.task(model, batch)
        if self.state.step % 4 < 3 and batch["index"][0] % 2:
            loss.total = loss.total + model.spare(batch["x"][:, :2]).square().sum() * (self.state.step != 5)
        return loss
"""
    )
    words = ["task._target_=more.Task", "precision=fp64", "micro_batch_size=1", "optimizer.weight_decay=0.1"]
    project.train("one", *words)
    project.ranks(3, "three", *words)
    assert_same(project / "three", project / "one", 1e-9)


def test_ddp_leaves_kept_gradients_alone_and_calls_no_hook_of_an_idle_parameter(project):
    (project / "more.py").write_text(
        """
import torch, mine, onward

class Keeping(onward.Hook):
    kept = None

    def before_fit(self, trainer):
        trainer.model.spare.weight.register_hook(lambda gradient: 1 / 0)
        trainer.model.head.weight.register_hook(lambda gradient: gradient * 2)

    def after_step(self, trainer):
        assert trainer.model.spare.weight.grad is None
        now = trainer.model.head.weight.grad
        if self.kept is not None:
            trainer.log({"change": (now - self.kept).norm()})
        self.kept = now
"""
    )
    words = ["+hooks.keeping._target_=more.Keeping", "precision=fp64", "micro_batch_size=1", "duration=3"]
    project.train("one", *words)
    project.ranks(3, "three", *words)
    assert_same(project / "three", project / "one", 1e-9)
    assert min(curves(project / "three")["change"].values()) > 0.1


def test_the_way_that_gpus_exchange_gives_the_bits_of_the_way_that_cpus_do(project):
    """With no carrier, and with the numbers added up where the gradients are."""
    (project / "more.py").write_text(
        """
from onward.parallel import ddp, exchange, ranks

class AsOnGPUs(ddp.DDP):
    def distribute(self, unit):
        super().distribute(unit)
        del self.module.carrier, self.carrier
        self._carrying = []
        exchange.Exchange.gather = lambda _, values: exchange.gather_on_device(values, ranks.join(), self.device.torch)
"""
    )
    words = ["model._target_=counting.all_used", "duration=4", "log.every=1", "micro_batch_size=2"]
    project.ranks(2, "cpus", *words)
    project.ranks(2, "gpus", *words, "strategy=more.AsOnGPUs")
    assert_same(project / "gpus", project / "cpus")
