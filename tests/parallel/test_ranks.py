"""Several ranks, as real processes over gloo."""

import json
import signal
import socket
import time

import pytest
import torch

from support import assert_same, curves, record, saved_steps, weights

EXACT = ["precision=fp64", "batch_size=7", "micro_batch_size=2", "optimizer.weight_decay=0.1"]
FSDP = ["strategy=fsdp", "memory.blocks=blocks.*"]
OWN = ["strategy=all_reduce"]  # the project's own
LATE = ["components.late.match=blocks.0.*", "components.late.start_after=3", "components.late.stop_after=9"]


def add(project, code):
    (project / "more.py").write_text("import os, torch, mine\nfrom onward import *\n" + code)


def test_one_two_and_three_ranks_agree_under_ddp_and_fsdp(project):
    # 22 samples leave a last batch of one, and 5 for validation leave ranks idle too.
    words = [*EXACT, *LATE, "hooks=[ema]"]
    project.train("one", *words)
    for count, strategy in [(2, []), (3, []), (2, FSDP), (3, FSDP)]:
        run = f"ranks_{count}_{len(strategy)}"
        first, *others = project.ranks(count, run, *words, *strategy)
        assert_same(project / run, project / "one", 1e-9)
        assert "step 12/12" in first.out and not any(other.text for other in others)
        assert (project / run / "logs" / f"rank_{count - 1}.log").read_text()
    assert set(curves(project / "one")["val/index"].values()) == {2.0}
    assert len(list((project / run / "checkpoints/latest").glob("model.*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], FSDP, OWN])
def test_three_ranks_resume_to_the_same_bits(project, strategy):
    words = [
        "model.batch_norm=true",
        "batch_size=12",
        "micro_batch_size=2",
        "hooks=[trouble,ema]",
        *LATE,
        *strategy,
    ]
    project.ranks(3, "unbroken", *words)
    words += ["hooks.trouble.at={step2:USR2,step5:TERM,step10:KILL}", "hooks.trouble.rank=2"]
    for step, number in [(2, signal.SIGUSR2), (5, signal.SIGTERM)]:
        project.ranks(3, "broken", *words, code=128 + number)
        assert saved_steps(project / "broken")[-1] == step
    assert [each.code for each in project.ranks(3, "broken", *words, code=None)] == [1, 1, -9]
    assert json.loads(project.onward("status", "broken", "--json").out)[0]["status"] == "lost"
    project.ranks(3, "broken", *words)
    assert_same(project / "broken", project / "unbroken")


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_layout(project):
    words = [*EXACT, "hooks=[trouble,ema]"]
    project.train("unbroken", *words)
    words.append("hooks.trouble.at={step3:TERM,step6:TERM,step9:TERM}")
    project.ranks(2, "moved", *words, *FSDP, code=143)
    project.train("moved", *words, code=143)
    project.ranks(3, "moved", *words, code=143)
    project.ranks(3, "moved", *words, *FSDP)
    assert_same(project / "moved", project / "unbroken", 1e-9)


@pytest.mark.slow
def test_a_batch_is_split_again_only_for_more_ranks_than_it_feeds(project):
    words = ["precision=fp64", "hooks.trouble.at={step3:TERM}"]
    project.ranks(2, "unbroken", "precision=fp64")
    project.ranks(2, "fewer", *words, code=143)
    assert "split again" not in project.train("fewer", *words).text
    assert_same(project / "fewer", project / "unbroken", 1e-9)
    project.train("more", *words, code=143)
    assert "split again" in project.ranks(2, "more", *words)[0].text


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], OWN, pytest.param(FSDP, marks=pytest.mark.needs_torch("2.13"))])
def test_ranks_drop_a_batch_together_and_may_use_different_parts(project, strategy):
    add(
        project,
        """
def task(model, batch):
    loss, indices = mine.task(model, batch), batch["index"].tolist() if model.training else []
    if 3 in indices:
        return None
    extra = model.spare(batch["x"][:, :2]).square().sum() if 5 in indices else 0
    return Loss((loss.total + extra) * (torch.nan if 8 in indices else 1), loss.count)
""",
    )
    words = [*EXACT, "task._target_=more.task", "batch_size=4", "data.size=24"]
    project.train("one", *words)
    project.ranks(2, "two", *words, *strategy)
    assert_same(project / "two", project / "one", 1e-9)
    assert curves(project / "two")["train/dropped_batches"][12] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], FSDP, OWN])
def test_a_loss_that_gathers_across_ranks_equals_the_whole_batch(project, strategy):
    add(
        project,
        """
import torch.distributed.nn.functional as collectives

def task(model, batch):
    own, first = model(batch["x"]), int(os.environ.get("RANK", 0)) * len(batch["x"])
    every = torch.cat(collectives.all_gather(own)) if torch.distributed.is_initialized() else own
    return torch.nn.functional.cross_entropy(own @ every.T, torch.arange(len(own)) + first)
""",
    )
    words = ["precision=fp64", "task._target_=more.task", "model.dropout=0", "data={size:24,val:0,noise:0}"]
    project.train("one", *words)
    project.ranks(2, "two", *words, *strategy)
    assert_same(project / "two", project / "one", 1e-9)


def test_reentrant_checkpointing_under_ddp_is_told_the_cure(project):
    add(
        project,
        """
from torch.utils.checkpoint import checkpoint

def task(model, batch):
    hidden = checkpoint(model.blocks[0], model.stem(batch["x"]), use_reentrant=True)
    return model.head(hidden).square().mean()
""",
    )
    results = project.ranks(2, "run", "task._target_=more.task", code=1)
    assert "use_reentrant=False" in results[0].err + results[1].err


def test_ddp_exchanges_gradients_once_per_update(project):
    add(
        project,
        """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

exchanges, build = [], DDP.__init__

def counted(state, bucket):
    exchanges.append(bucket.index())
    return allreduce_hook(state, bucket)

DDP.__init__ = lambda self, *a, **k: (build(self, *a, **k), self.register_comm_hook(None, counted))[0]

class Count(Hook):
    def after_step(self, trainer):
        trainer.log({"exchanges": exchanges.count(0)})
""",
    )
    project.ranks(2, "run", "micro_batch_size=1", "duration=3", "+hooks.count._target_=more.Count")
    assert curves(project / "run")["exchanges"] == {1: 1, 2: 2, 3: 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "stateful"])
def test_uneven_stream_shards_end_together_and_resume(project, kind):
    words = [f"data={{kind:{kind},size:16,shares:[6,10]}}", "batch_size=4", "duration=2ep", "log.every=1ep"]
    project.ranks(2, "unbroken", *words)
    found = curves(project / "unbroken")
    assert found["train/index"] == found["val/index"] == {5: 7.5, 10: 7.5}
    project.ranks(2, "broken", *words, "hooks.trouble.at={step4:TERM}", code=143)
    assert "2 rank" in project.train("broken", *words, "hooks.trouble.at={step4:TERM}", code=2).err
    project.ranks(2, "broken", *words, "hooks.trouble.at={step4:TERM}")
    assert_same(project / "broken", project / "unbroken")


@pytest.mark.slow
def test_whole_set_metrics_count_each_sample_once(project):
    add(
        project,
        """
from torchmetrics.aggregation import CatMetric, SumMetric
total, every = SumMetric(), CatMetric()

def task(model, batch):
    loss = mine.task(model, batch)
    return Loss(loss.total, loss.count, {"sum": (total, batch["index"] + 1), "all": (every, batch["index"])})

def data():
    return Data(mine.Points(8), {"five": mine.Points(5), "one": mine.Points(1)})
""",
    )
    project.ranks(
        2, "run", "task._target_=more.task", "data._target_=more.data", "duration=6", "batch_size=4"
    )
    found = curves(project / "run")
    assert (found["val/five/sum"], found["val/one/sum"]) == ({5: 15, 6: 15}, {5: 1, 6: 1})
    assert [found[f"val/five/all/{index}"][6] for index in range(5)] == [0, 1, 2, 3, 4]
    assert found["val/loss"][6] == pytest.approx(
        (9 * found["val/five/loss"][6] + found["val/one/loss"][6]) / 10
    )


def test_a_rank_that_raises_ends_the_job_with_its_traceback(project):
    first, second = project.ranks(2, "run", "hooks.trouble={at:{step5:raise},rank:1}", code=1)
    assert "ZeroDivisionError" in second.err and "Traceback" not in first.text
    attempt = record(project / "run")["attempts"][0]
    assert attempt["status"] == "failed" and "ZeroDivisionError" in attempt["error"]
    assert time.time() - attempt["heartbeat"] < 10


def test_a_taken_meeting_port_is_refused(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        result = project.train("run", code=2, env={**meeting, "WORLD_SIZE": "2", "RANK": "0"})
    assert "already in use" in result.err and "MASTER_PORT" in result.err and "Traceback" not in result.err
    assert not (project / "run").exists()


@pytest.mark.slow
def test_the_watchdog_dumps_every_ranks_stack(project):
    first, second = project.ranks(2, "run", "hooks.trouble={at:{step3:hang},rank:1}", "watchdog=4s", code=1)
    assert "in must_meet" in first.err and "mine.py" in second.err
    assert record(project / "run")["attempts"][0]["transient"]


def test_a_meta_model_starts_the_same_on_any_layout(project):
    words = [*EXACT, "memory={meta_init:true,recompute:true,blocks:[blocks.*]}"]
    project.train("one", *words)
    project.ranks(2, "two", *words, *FSDP)
    assert_same(project / "two", project / "one", 1e-9)
    project.ranks(2, "loaded", *words, *FSDP, "init.path=one", "lr=0", "duration=1")
    torch.testing.assert_close(weights(project / "loaded"), weights(project / "one"), rtol=0, atol=0)


def test_a_task_may_freeze_one_network_while_it_trains_the_other(project):
    add(
        project,
        """
class Alternate(Hook):
    def before_step(self, trainer):
        self.even = trainer.state.step % 2 == 0

    def __call__(self, model, batch):
        model.stem.requires_grad_(self.even)
        model.head.requires_grad_(not self.even)
        return mine.task(model, batch)
""",
    )
    words = [*EXACT, "task._target_=more.Alternate", "eval.every=null"]
    project.train("one", *words)
    for code in (143, 0):
        project.ranks(2, "two", *words, "hooks.trouble.at.step3=TERM", code=code)
    assert_same(project / "two", project / "one", 1e-9)


@pytest.mark.slow
def test_a_whole_set_metric_counts_samples_that_only_another_rank_had(project):
    add(
        project,
        """
from torchmetrics import SumMetric

sums = {"late": SumMetric(), "once": SumMetric()}

def task(model, batch):
    loss, index = mine.task(model, batch), batch["index"].item()
    wanted = {"late": index in (1, 2, 3), "once": index == 3}
    return Loss(loss.total, loss.count, {key: (sums[key], batch["index"]) for key in sums if wanted[key]})
""",
    )
    project.ranks(2, "run", "task._target_=more.task", "micro_batch_size=1", "duration=1")
    assert [curves(project / "run")[f"val/{key}"] for key in ("late", "once")] == [{1: 6}, {1: 3}]
