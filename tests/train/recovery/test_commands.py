"""Recovery through the commands: advice, kills, ranks, and what status and MLflow show."""

import json
import re
import shlex

import pytest
from mlflow import MlflowClient

from support import assert_same, curves, record

LEARNING = ["data._target_=mishaps.data", "data.size=4096", "batch_size=16", "eval.every=20"]
RUIN = ["hooks.ruin._target_=mishaps.Ruin", "hooks.ruin.steps=[45]"]
HEALING = [
    *LEARNING,
    *RUIN,
    *["duration=60", "spikes={action:rollback,window:16,lr_factor:0.5}", "data.poisoned=[[400,404]]"],
    *["hooks.blows._target_=mishaps.Blows", "hooks.blows.signal=9", "checkpoint.every=7"],
]
CRAMPED = ["micro_batch_size=auto", "hooks.cramped._target_=mishaps.Cramped", "hooks.cramped.since=6"]
FSDP = ["strategy=fsdp", "memory.blocks=blocks.*"]


def events(run):
    return [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]


def follow(project, error):
    (command,) = re.findall(r"`onward (resume [^`]*)`", error)
    return project.onward(*shlex.split(command))


@pytest.mark.slow
@pytest.mark.parametrize("clip", ["null", "1e30"])
def test_the_command_printed_after_a_divergence_finishes_the_run(project, clip):
    words = [*LEARNING, "optimizer=sgd", f"clip_norm={clip}", "lr=3", "scheduler.warmup=60", "duration=100"]
    result = project.train("my run", *words, "checkpoint={every:1,keep_last:100}", code=1)
    follow(project, result.err)
    assert record(project / "my run_lower")["warning"] is None
    assert curves(project / "my run_lower")["val/loss"][100] < 1


def test_with_no_sound_checkpoint_the_advice_is_to_start_again(project):
    result = project.train("run", "optimizer=sgd", "clip_norm=null", "lr=1e6", "duration=100", code=1)
    project.onward("sync", "run")
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")
    note = client.get_run(record(project / "run")["mlflow_run_id"]).data.tags["mlflow.note.content"]
    status = project.onward("status", "run").out
    for text in (result.text, (project / "run/logs/rank_0.log").read_text(), status, note):
        assert "start again" in " ".join(text.split()) and "resume" not in text


def test_the_command_printed_past_the_last_rollback_finishes_the_run(project):
    follow(project, project.train("run", *HEALING, "spikes.rollbacks=0", "eval.every=16", code=1).err)
    losses = curves(project / "run")["val/loss"]
    assert losses[60] < losses[16]  # the anchor's
    assert record(project / "run")["warning"] is None


def test_kills_before_during_and_after_each_recovery_change_nothing(project):
    words = [*HEALING, *CRAMPED, "hooks.cramped.room=5"]
    project.train("unbroken", *words)
    kinds = [each["kind"] for each in events(project / "unbroken")]
    assert {"shrink", "skip", "rollback"} == set(kinds) and kinds.count("rollback") == 1
    for batch in (7, 9, 20, 8, 18, 12, 20, 24):
        project.train("broken", *words, code=-9, env={"BLOW_AT_BATCH": str(batch)})
    project.train("broken", *words)
    assert_same(project / "broken", project / "unbroken")
    assert events(project / "broken") == events(project / "unbroken")

    shown = project.onward("status", "broken").out
    assert re.search(r"Step 45: .* Rolled back to the weights of step", shown) and "Step 6: Ran out" in shown
    project.onward("sync", "broken")
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")
    run = client.get_run(record(project / "broken")["mlflow_run_id"])
    assert run.data.metrics["train/rollbacks"] == 1 and "1 rollback" in run.data.tags["onward.events"]
    assert "Rolled back" in run.data.tags["onward.events"]


@pytest.mark.slow
def test_a_run_that_ends_far_above_its_level_is_marked_in_status_and_mlflow(project):
    result = project.train("run", "lr=100", "duration=30")
    assert "far above" in result.text and "far above" in project.onward("status", "run").out
    project.onward("sync", "run")
    client = MlflowClient(f"sqlite:///{project.path}/mlflow.db")
    assert "far above" in client.get_run(record(project / "run")["mlflow_run_id"]).data.tags["onward.warning"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], FSDP, ["strategy=all_reduce"]], ids=["ddp", "fsdp", "own"])
def test_two_ranks_skip_and_roll_back_as_one_does_and_through_a_kill(project, strategy):
    words = [*HEALING, "precision=fp64", "model.dropout=0"]
    project.train("one", *words)
    project.ranks(2, "two", *words, *strategy)
    assert curves(project / "two")["val/loss"] == pytest.approx(curves(project / "one")["val/loss"], abs=1e-9)
    assert curves(project / "two")["train/rollbacks"][60] == 1
    command = ["train", "experiment=tiny", "run.dir=broken", *words, *strategy]
    for each in project.start_ranks(2, *command, env={"BLOW_AT_BATCH": "64"}):
        assert each.wait(None).code
    project.ranks(2, "broken", *words, *strategy)
    assert_same(project / "broken", project / "two")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "strategy"), [("forward", []), ("backward", []), ("evaluation", []), ("backward", FSDP)]
)
def test_one_rank_of_two_runs_out_and_the_next_start_equals_a_run_with_room(project, where, strategy):
    words = [
        *CRAMPED,
        "precision=fp64",
        "model.dropout=0",
        "hooks.cramped.rank=1",
        "data={val:12,noise:0}",
        *strategy,
    ]
    project.ranks(2, "roomy", *words, "hooks.cramped.room=3")
    words += ["hooks.cramped.room=2", f"hooks.cramped.where={where}"]
    assert "Rank 1 ran out of memory" in project.ranks(2, "cramped", *words, code=1)[1].err
    project.ranks(2, "cramped", *words)
    assert_same(project / "cramped", project / "roomy", 1e-9)
    assert [each["kind"] for each in events(project / "cramped")] == ["shrink"]


def test_a_real_allocation_fails_under_a_memory_cap(project):
    cap = f"hooks.cap={{_target_:mishaps.Cap,room:{3 * 2**30}}}"
    project.train(
        "run", "micro_batch_size=auto", cap, f"hooks.greedy={{_target_:mishaps.Greedy,each:{2**30 + 2**20}}}"
    )
    sizes = [(each["phase"], each["size"]) for each in record(project / "run")["shrinks"]]
    assert sizes == [("training", 3), ("training", 2), ("evaluation", 3), ("evaluation", 2)]


def test_ruined_weights_that_a_resume_takes_as_its_anchor_are_not_called_sound(project):
    project.train("run", *LEARNING, *RUIN, "hooks.ruin.factor=nan", "duration=60", code=1)
    error = project.onward("resume", "run", "spikes.action=rollback", code=1).err
    assert "sound weights" not in error and "No update has succeeded" in error
    assert "--fork" in error or "start again" in error
