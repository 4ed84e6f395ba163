"""Under `strategy=elastic`, a run has the same bits on any number of ranks, or is refused."""

import math
import random
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data, InputError
from onward.parallel import elastic
from support import assert_same, commands, curves, presets, record, saved_steps, simulated, weights
from support.layers import KINDS, Stack, mean_error, samples
from support.project import mine
from support.training import Calls, fit, net

ELASTIC = {"strategy": "elastic", "micro_batch_size": 2}
JOB = ["experiment=tiny", "strategy=elastic", "log.every=2", "eval.every=3", "duration=8"]
JOB += ["model._target_=drawn.Net", "data._target_=drawn.data", "task._target_=drawn.Task"]
JOB += ["+hooks.witness._target_=drawn.Witness", "hooks=[trouble,ema,grad_norms]"]
SLOW = pytest.mark.slow
EXHAUSTIVE = [SLOW, pytest.mark.exhaustive]


def on_ranks(project, count, run, *words, code=0, env=None):
    """With more threads for fewer ranks, as a launcher would give."""
    env = {"OMP_NUM_THREADS": "2" if count == 1 else "1", **(env or {})}
    started = project.start_ranks(count, "train", f"run.dir={run}", *words, env=env)
    results = [each.wait(None) for each in started]
    assert {each.code for each in results} == {code}, "\n".join(each.text for each in results)
    return "".join(each.text for each in results)


def draw(seed):
    chance = random.Random(seed)
    micro = chance.randint(1, 3)
    count = chance.choice([2, 3, 5, 6, 7, 9, 11, 13])
    batch = micro * count - chance.randrange(micro)
    size = batch * chance.randint(2, 4) + chance.randrange(1, batch)
    return [
        f"seed={seed}",
        f"precision={('fp32', 'bf16')[seed % 2]}",
        f"batch_size={batch}",
        f"micro_batch_size={micro}",
        f"data.size={size}",
        f"clip_norm={chance.choice(['null', 0.5, 0.5])}",
        f"optimizer={chance.choice(['adamw', 'adamw', 'sgd', 'muon' if hasattr(torch.optim, 'Muon') else 'adam'])}",
        f"model.batch_norm={chance.random() < 0.6}",
        f"task.spoilt={chance.choice([-1, 1])}",
        f"task.skipped={chance.choice([-1, -1, 2])}",
        f"task.plain={chance.random() < 0.2}",
        f"workers={chance.choice([0, 0, 0, 1])}",
    ]


def through_changes(project, counts, run, *words, env=None):
    """An attempt on each rank count, of two updates but for the last."""
    pauses = ",".join(f"step{2 * number}:TERM" for number in range(1, len(counts)))
    for number, count in enumerate(counts, 1):
        code = 0 if number == len(counts) else 143
        on_ranks(project, count, run, *words, f"hooks.trouble.at={{{pauses}}}", code=code, env=env)
    assert [each["ranks"] for each in record(run)["attempts"]] == list(counts)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=SLOW if seed == 1 else EXHAUSTIVE) for seed in range(12)],
)
def test_a_drawn_job_has_the_same_bits_through_any_change_of_ranks(project, seed):
    job = [*JOB, *draw(seed)]
    counts = random.Random(seed).sample([1, 2, 3, 4], 4)
    on_ranks(project, 1, "one", *job)
    through_changes(project, counts, "changing", *job)
    assert_same("changing", "one")
    assert {"val/loss", "test/loss", "train/grad_norm"} <= curves("one").keys()
    assert set(curves("one")["threads"].values()) == {1}


def test_three_ranks_give_the_bits_of_one(project):
    job = [*JOB, "batch_size=13", "micro_batch_size=2", "data.size=41", "model.batch_norm=true"]
    job += ["task.spoilt=1", "duration=4"]
    on_ranks(project, 1, "one", *job)
    on_ranks(project, 3, "three", *job)
    assert_same("three", "one")
    assert curves("one")["train/dropped_batches"]
    assert set(curves("three")["threads"].values()) == {1}


def test_the_threads_are_the_strategys_for_as_long_as_it_trains():
    before = torch.get_num_threads()
    seen = []
    look = Calls(after_step=lambda trainer: seen.append(torch.get_num_threads()))
    fit("run", hooks=[look], duration=1, strategy=elastic.Elastic(before + 1), micro_batch_size=2)
    assert seen == [before + 1]
    assert torch.get_num_threads() == before


@SLOW
@pytest.mark.needs_torch("2.10")
def test_it_holds_on_the_simulated_accelerator(project):
    job = [*JOB, "batch_size=10", "micro_batch_size=2", "model.batch_norm=true", "device=auto", "duration=4"]
    on_ranks(project, 1, "one", *job, env=simulated.ENVIRONMENT)
    through_changes(project, (3, 2), "changing", *job, env=simulated.ENVIRONMENT)
    assert record("changing")["attempts"][0]["device"].startswith("sim")
    assert_same("changing", "one")


@SLOW
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", presets.JOBS)
def test_every_preset_has_the_same_bits_through_a_change_of_ranks(project, monkeypatch, name):
    commands.fork_with_transformers(monkeypatch)
    presets.write_files(project.path)
    job = [*presets.JOBS[name], "strategy=elastic", "batch_size=5", "micro_batch_size=1", "log.every=1"]
    job += ["+hooks.trouble._target_=mine.Trouble", "+hooks.trouble.at=null", "device=cpu", "compile=false"]
    on_ranks(project, 1, "one", *job)
    through_changes(project, (3, 2), "changing", *job)
    assert_same("changing", "one")
    texts = [
        {each.relative_to(run): each.read_text() for each in Path(run).glob("media/**/*.txt")}
        for run in ("one", "changing")
    ]
    assert texts[0] == texts[1]


def test_the_gradient_is_the_halved_sum_over_the_micro_batches():
    def halved(parts):
        half = math.ceil(len(parts) / 2)
        return parts[0] if len(parts) == 1 else halved(parts[:half]) + halved(parts[half:])

    rows = torch.randn(7, 500, generator=torch.Generator().manual_seed(0))
    found = []
    look = Calls(before_update=lambda trainer: found.append(trainer.model.weight.grad[0].clone()))
    data = Data(TensorDataset(rows), order=lambda epoch, generator: range(7))
    settings = {**ELASTIC, "batch_size": 7, "micro_batch_size": 1, "duration": 1}
    fit("run", nn.Linear(500, 1), data, lambda model, batch: model(batch[0]).sum(), [look], **settings)
    parts = list(rows * torch.tensor(1 / 7))
    assert found[0].equal(halved(parts))
    assert not found[0].equal(sum(parts))


def test_every_dense_kind_of_weight_trains_as_under_ddp():
    kinds = [kind for kind in KINDS if "sparse" not in kind and kind not in ("batch norm", "spectral norm")]
    for strategy in ("ddp", "elastic"):
        data = Data(TensorDataset(*samples(11)))
        settings = {**ELASTIC, "strategy": strategy, "precision": "fp64", "batch_size": 7, "duration": 3}
        fit(strategy, Stack(kinds, torch.float64), data, mean_error, clip_norm=0.1, **settings)
    assert_same("elastic", "ddp", 1e-9)


def test_running_statistics_follow_the_first_micro_batch_of_each_update():
    rows = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    data = Data(TensorDataset(rows), order=lambda epoch, generator: range(12))
    settings = {**ELASTIC, "batch_size": 6, "duration": 2}
    fit("run", nn.BatchNorm1d(3), data, lambda model, batch: model(batch[0]).square().mean(), **settings)
    right = nn.BatchNorm1d(3)
    right(rows[:2])
    right(rows[6:8])
    for name, value in right.named_buffers():
        assert weights("run")[name].equal(value)


def test_the_gradients_that_are_held_grow_with_the_logarithm_of_the_micro_batches(monkeypatch):
    alive, peaks = [], []
    make = elastic.Elastic._empty

    def counted(self):
        flats = make(self)
        alive.append(weakref.ref(flats[0]))
        peaks.append(sum(each() is not None for each in alive))
        return flats

    monkeypatch.setattr(elastic.Elastic, "_empty", counted)
    settings = {**ELASTIC, "batch_size": 64, "micro_batch_size": 1, "duration": 2}
    fit("run", data=mine.data(128, val=0), **settings)
    assert max(peaks) == 7


def test_a_rank_holds_and_sends_few_nodes_and_one_where_the_ranks_halve_the_batch():
    for count in [*range(1, 70), 255, 1000]:
        for ranks in (2, 3, 4, 5, 8):
            rounds = elastic._rounds(count, ranks)
            assert sorted(index for nodes in rounds for node in nodes for index in node or ()) == [
                *range(count)
            ]
            assert len(rounds) <= max(1, 2 * math.ceil(math.log2(count)))
            for rank in range(ranks):
                tree = elastic.Tree(count)
                for index in elastic._share(count, rank, ranks):
                    assert len(tree.sums) <= 2 * math.ceil(math.log2(count))
                    tree.add(range(index, index + 1), [])
            if ranks == 2 or (ranks in (4, 8) and count % ranks == 0):
                assert len(rounds) == 1


class Counting:
    calls = 0

    def __call__(self, model, batch):
        return mine.task(model, batch)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Remembering(nn.Identity):
    def get_extra_state(self):
        return 0

    def set_extra_state(self, state):
        pass


def yielding(model, batch):
    yield "all", mine.task(model, batch)


def with_part(part):
    model = net()
    model.part = part
    return {"model": model}


def with_forward(change, **options):
    model = net()
    model.register_buffer("seen", torch.zeros(1), **options)
    model.register_forward_pre_hook(lambda module, inputs: (change(module), inputs)[1])
    return {"model": model}


def with_teacher():
    """It follows as in MoCo, which changes nothing in the first update."""
    job = with_forward(lambda self: self.teacher.data.lerp_(self.head.bias.data, 0.25))
    job["model"].teacher = nn.Parameter(job["model"].head.bias.detach().clone(), requires_grad=False)
    return job


REFUSED = {
    "since null would follow": lambda: {"micro_batch_size": None},
    "since auto would follow": lambda: {"micro_batch_size": "auto"},
    "threads=0 must be 1 or more": lambda: {"strategy": elastic.Elastic(0)},
    "train is a stream": lambda: {"data": mine.data(kind="stream")},
    "test is a stream": lambda: {"data": Data(mine.Points(8), test=mine.Stream(4, 1))},
    "task Counting has state": lambda: {"task": Counting()},
    "module Remembering has state": lambda: with_part(Remembering()),
    "task yields": lambda: {"task": yielding},
    "part is a SyncBatchNorm": lambda: with_part(nn.SyncBatchNorm(2)),
    "part has a sparse gradient": lambda: with_part(nn.Embedding(2, 2, sparse=True)),
    "eval.batches counts val_batch_sizes": lambda: {
        "data": Data(mine.Points(8), mine.Points(4, 1), val_batch_sizes={"val": 2}),
        "eval": {"batches": 1},
    },
    "changes Net.seen": lambda: with_forward(lambda self: self.seen.add_(1), persistent=False),
    "resizes the buffer seen": lambda: with_forward(lambda self: setattr(self, "seen", torch.ones(2))),
    "resizes the buffer late": lambda: with_forward(lambda self: self.register_buffer("late", torch.ones(1))),
    "changes the weight head.bias": lambda: with_forward(lambda self: self.head.bias.detach().add_(1)),
    "changes the weight stem.bias": lambda: with_forward(lambda self: self.stem.bias.data.add_(1)),
    "changes the weight teacher": lambda: with_teacher(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_follow_the_rank_count_is_refused_by_name_on_one_rank_too(message):
    with pytest.raises(InputError, match=message):
        fit("run", **{**ELASTIC, **REFUSED[message]()})
    assert not Path("run/checkpoints").exists() or not saved_steps("run")


def test_a_forward_pass_may_mask_a_weight_since_doing_so_again_changes_nothing():
    job = with_forward(lambda self: self.head.bias.data.mul_(torch.tensor([1, 0, 1])))
    assert fit("run", duration=2, **job, **ELASTIC).state.step == 2


def test_no_prediction_sees_what_another_micro_batch_did_to_a_buffer():
    def task(model, batch):
        return mine.task(model, batch)

    task.predict = lambda model, batch: {"seen": model(batch["x"])[:, 0] * 0 + model.seen}
    job = with_forward(lambda self: self.seen.add_(1))
    rows = fit("run", task=task, duration=2, **job, **ELASTIC).predict()
    assert [row["seen"] for row in rows] == [3] * 5


def test_a_task_may_say_that_its_state_is_the_same_on_all_ranks():
    task = Counting()
    task.replicated = True
    assert fit("run", task=task, duration=1, **ELASTIC).state.step == 1


@SLOW
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+hooks.witness.own=state", "the state of hooks.witness differs between the ranks"),
        ("+hooks.witness.own=weight", "the weight turned differs between the ranks"),
        ("+hooks.witness.own=later", "the weight turned differs between the ranks"),
        ("task.exchanges=all_reduce", "The task exchanges tensors between the ranks"),
        ("task.exchanges=broadcast", "The task exchanges tensors between the ranks"),
    ],
)
def test_what_shows_only_on_several_ranks_is_refused_before_a_save(project, word, message):
    assert message in on_ranks(project, 2, "run", *JOB, "micro_batch_size=2", word, code=2)
    assert not saved_steps("run")


def test_a_task_that_adapts_other_code_is_refused():
    class Adapter(Counting):
        replicated = True

        def adapt(self, trainer):
            pass

        def decide(self, trainer, given):
            return {}

    with pytest.raises(InputError, match="the task Adapter adapts code that sees the ranks"):
        fit("run", task=Adapter(), **ELASTIC)
