"""Spikes and divergence, in one process."""

import copy
import json
import math
import random
from pathlib import Path

import pytest
import torch

from onward import InputError
from onward.errors import RunError
from onward.run import events
from onward.train.recovery.spikes import LossLevel, SpikeDetector
from support import assert_equal, assert_same, curves, record, saved_steps, wait_for, weights
from support.project import adversaries, mishaps
from support.project.mishaps import Ruin
from support.training import Calls, fit, interrupt, paused

BATCH = 16


def train(run, action, *hooks, data=None, spikes=None, **settings):
    given = {"duration": 200, "batch_size": BATCH, "eval": {"every": 50}, **settings}
    spikes = {"action": action, "window": 32, **(spikes or {})}
    return fit(run, data=data or mishaps.data(), hooks=hooks, spikes=spikes, **given)


def poisoned(*batches, factor=100.0):
    return mishaps.data(poisoned=[(each * BATCH, (each + 1) * BATCH) for each in batches], factor=factor)


def told(run, *kinds):
    found = events.read(Path(run, "events.jsonl"))
    return [(each["step"], each["kind"]) for each in found if not kinds or each["kind"] in kinds]


def last(run, name="val/loss"):
    return max(curves(run)[name].items())[1]


def test_the_rule_is_six_deviations_of_the_window_once_half_of_it_exists():
    chance = random.Random(0)
    for index in range(100):
        losses = [chance.gauss(3, 0.1) for _ in range(chance.randrange(1, 40))]
        detector = SpikeDetector(16, 6)
        detector.load_state_dict({"losses": losses, "norms": [1.0] * len(losses), "held": [], "seen": 0})
        window = torch.tensor(losses[-16:] if len(losses) > 1 else losses * 2, dtype=torch.float64)
        is_over = index % 2 == 1
        loss = (window.mean() + window.std() * (6.01 if is_over else 5.99)).item()
        assert bool(detector.judge(loss, 1.0)) == (is_over and len(losses) >= 8)


@pytest.mark.parametrize("ruined", range(1, 16))
def test_ruin_at_the_end_of_a_block_never_passes_for_noise(ruined):
    level = LossLevel()
    for step in range(32):
        level.add(5 - step / 10 if step < 32 - ruined else 1e6, step)
    assert level.is_far_above(10)


def test_a_warning_changes_no_bit_and_names_the_step_and_the_samples(caplog):
    train("warned", "warn", data=poisoned(100))
    assert "Update 101 is a spike" in caplog.text and "1600" in caplog.text
    train("blind", "warn", data=poisoned(100), spikes={"sigma": 1e30})
    assert_equal(weights("warned"), weights("blind"))
    assert curves("warned") == curves("blind") and told("blind") == []


def test_warnings_end_and_events_do_not(caplog):
    train("run", "warn", data=poisoned(*range(100, 180, 10)))
    assert caplog.text.count("is a spike") == 5 and "Further spikes" in caplog.text
    assert {(step, "spike") for step in range(100, 180, 10)} <= set(told("run"))


@pytest.mark.parametrize(("lr", "hooks"), [(1e-2, [Ruin([190])]), (100, [])])
def test_a_run_that_ends_far_above_its_level_says_so(caplog, lr, hooks):
    train("run", "warn", *hooks, lr=lr, scheduler="constant")
    assert "far above" in record("run")["warning"] and record("run")["warning"] in caplog.messages[-2:]


def test_skipping_two_poisoned_batches_ends_as_the_clean_run_does():
    plain = {"optimizer": "sgd", "clip_norm": None}
    train("clean", "skip", **plain)
    train("skipped", "skip", data=poisoned(120, 170, factor=30), **plain)
    train("trained", "warn", data=poisoned(120, 170, factor=30), **plain)
    assert told("clean") == [] and record("clean")["warning"] is None
    assert told("skipped") == [(120, "skip"), (169, "skip")] and last("skipped", "train/skipped_batches") == 2
    assert last("skipped") < 1.2 * last("clean") < last("trained")


@pytest.mark.parametrize("action", ["skip", "rollback"])
def test_a_new_source_of_data_is_trained_on_after_a_while(action):
    data = mishaps.data(8192, [(100 * BATCH, 8192)], factor=5)
    train("run", action, data=data, duration=300, spikes={"lr_factor": 0.5}, scheduler="constant")
    assert 16 <= last("run", "train/skipped_batches") <= 32 and last("run", "lr/default") == 1e-2
    assert max(step for step, _ in told("run")) < 110


@pytest.mark.slow
@pytest.mark.parametrize("factor", [100, math.nan])
def test_ruined_weights_are_rolled_back_once(factor):
    train("clean", "rollback")
    train("run", "rollback", Ruin([120], factor))
    assert told("run", "rollback") == [(120, "rollback")] and last("run", "train/rollbacks") == 1
    assert last("run") < 1.2 * last("clean") and record("run")["warning"] is None
    assert list(curves("run")["train/loss"]) == list(range(1, 201))


class Counter(Calls):
    count = 0

    def after_step(self, trainer):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_weights_optimizer_and_hooks_go_back_and_the_schedule_goes_on_at_a_lower_rate():
    seen = {}

    def note(trainer):
        (optimizer,) = trainer.optimizers
        state = [trainer.model.state_dict(), optimizer.state_dict()["state"], counter.count]
        seen[trainer.state.step] = copy.deepcopy(state)

    counter = Counter()
    train("run", "rollback", counter, Calls(before_step=note), Ruin([120]), spikes={"lr_factor": 0.5})
    assert_equal(seen[120], seen[96])
    train("clean", "rollback")
    rates = curves("clean")["lr/default"]
    assert curves("run")["lr/default"] == {step: rate / (1 + (step > 120)) for step, rate in rates.items()}


def test_anchors_are_two_checkpoints_that_pruning_spares():
    counts = []
    counting = Calls(after_save=lambda trainer, path: counts.append(len(saved_steps("run"))))
    saving = {"every": 3, "keep_last": 1, "keep_best": 0}
    train("run", "rollback", Ruin([120]), counting, checkpoint=saving)
    assert max(counts) == 3 and last("run", "train/rollbacks") == 1


@pytest.mark.parametrize("damaged", [[32], [32, 48], [16, 32, 48]])
def test_a_damaged_anchor_is_passed_over_for_another_sound_checkpoint(damaged):
    def damage(trainer):
        for step in damaged if trainer.state.step == 55 else ():
            file = Path(f"run/checkpoints/step_{step:08d}/model.safetensors")
            wait_for(file.exists)  # it is written in the background
            file.write_bytes(b"")

    saving = {"keep_every": 16, "keep_last": 1, "keep_best": 0}
    hooks = Ruin([56]), Calls(after_step=damage)
    if 16 in damaged:
        with pytest.raises(RunError, match="every checkpoint from before that is damaged"):
            train("run", "rollback", *hooks, duration=62, checkpoint=saving)
        return
    train("run", "rollback", *hooks, duration=62, checkpoint=saving)
    (rollback,) = [each for each in events.read(Path("run/events.jsonl")) if each["kind"] == "rollback"]
    assert f"weights of step {16 if 48 in damaged else 48}" in rollback["reason"]
    assert last("run") < 5


def test_past_the_limit_it_fails_with_the_anchors_weights_and_stays_failed():
    for _ in range(2):
        with pytest.raises(RunError, match=r"spikes\.rollbacks=1 is used up"):
            train("run", "rollback", Ruin([70, 120]), spikes={"rollbacks": 1})
    assert told("run", "rollback", "limit") == [(70, "rollback"), (120, "limit")]
    assert_equal(weights("run"), weights("run", 96))


def test_a_rollback_to_the_start_has_a_fresh_optimizer():
    train("run", "rollback", Ruin([3], math.nan))
    assert "weights of step 0" in events.read(Path("run/events.jsonl"))[-1]["reason"] and last("run") < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        {"_target_": "schedulefree.AdamWScheduleFree"},
        {"_target_": "pytorch_optimizer.Prodigy"},
        {"_target_": "pytorch_optimizer.Ranger"},
        {"_target_": "torch.optim.SGD", "momentum": 0.9},
    ],
    ids=lambda each: each["_target_"],
)
@pytest.mark.parametrize("step", [3, 120])
def test_other_optimizers_come_back_from_ruin_and_resume_after_it(optimizer, step):
    lr = 1.0 if "Prodigy" in optimizer["_target_"] else 1e-2
    settings = {"optimizer": optimizer, "lr": lr, "scheduler": "constant"}
    train("run", "rollback", Ruin([step], math.nan), Calls(), **settings)
    train("clean", "rollback", **settings)
    # The updates since the anchor are lost, so compare with the clean run at that many. At a constant rate
    # the loss wanders, so a mean of 50 updates stands for it.
    lost = step - (96 if step > 96 else 0)
    ours, clean = (list(curves(name)["train/loss"].values()) for name in ("run", "clean"))
    assert last("run", "train/rollbacks") == 1
    assert sum(ours[-50:]) < 1.2 * sum(clean[-50 - lost : -lost])
    pause = Calls(after_step=lambda trainer: trainer.state.step == step + 1 and interrupt())
    with paused():
        train("broken", "rollback", Ruin([step], math.nan), pause, **settings)
    train("broken", "rollback", Ruin([step], math.nan), Calls(), **settings)
    assert_same("broken", "run")


@pytest.mark.slow
@pytest.mark.parametrize("every", [5, 7])
def test_pauses_before_during_and_after_skips_and_rollbacks_change_nothing(every):
    def attempt(run, pause):
        hooks = Ruin([32, 70], 100), Ruin([50], math.nan), Counter(), pause
        spikes = {"lr_factor": 0.5, "window": 16}
        train(run, "rollback", *hooks, data=poisoned(25), duration=75, eval={"every": 10}, spikes=spikes)

    attempt("unbroken", Calls())
    assert [step for step, _ in told("unbroken", "rollback")] == [32, 50, 70]
    batches = 0

    def count(trainer):
        nonlocal batches
        batches += 1
        if batches % every == 0 and batches < 130:
            interrupt()

    while not Path("broken").exists() or record("broken")["status"] != "finished":
        try:
            attempt("broken", Calls(before_step=count))
        except SystemExit:
            assert batches < 200
    assert_same("broken", "unbroken")
    assert Path("broken/events.jsonl").read_text() == Path("unbroken/events.jsonl").read_text()


def test_networks_that_take_turns_are_rolled_back_together():
    ruin = Calls(after_step=lambda t: t.state.step == 40 and t.model.generator[0].weight.data.fill_(math.nan))
    parts = {name: {"match": f"{name}.*"} for name in ("generator", "discriminator")}
    job = adversaries.networks(), adversaries.data(), adversaries.task, [ruin]
    spikes = {"action": "rollback", "window": 16}
    fit("run", *job, duration=60, components=parts, spikes=spikes, eval={"metric": "val/generator_loss"})
    assert last("run", "train/rollbacks") == 1
    assert all(each.isfinite().all() for each in weights("run").values())


def test_a_factor_that_raises_the_rate_is_refused():
    with pytest.raises(InputError, match="would raise the rate"):
        train("run", "rollback", spikes={"lr_factor": 2})


def test_the_save_of_a_failing_run_spares_the_checkpoint_that_its_message_names():
    saving = {"every": 10, "keep_last": 2, "keep_best": 0}
    with pytest.raises(RunError, match="step_00000020 is sound"):
        train("run", "warn", Ruin([22], 1e4), Ruin([35], math.nan), checkpoint=saving)
    assert saved_steps("run") == [20, 30, 35]


def ending_in_a_rollback(every, *hooks):
    given = {"data": mishaps.data(58 * BATCH), "duration": "1ep", "eval": {"every": every}}
    train("run", "rollback", Ruin([42]), *hooks, **given)
    assert told("run", "rollback") == [(42, "rollback")]
    return json.loads(Path("run/checkpoints/latest/manifest.json").read_text())["score"]


def test_an_evaluation_after_a_rollback_in_the_last_batch_scores_the_checkpoint():
    assert ending_in_a_rollback(50) == last("run") == record("run")["last"] < 2
    assert record("run")["warning"] is None


def test_an_evaluation_before_a_rollback_in_the_last_batch_is_not_the_result():
    with paused():
        ending_in_a_rollback(21, Calls(after_epoch=lambda trainer: interrupt()))
    assert ending_in_a_rollback(21, Calls()) is None and record("run")["last"] is None
    assert "onward eval" in record("run")["warning"]


@pytest.mark.parametrize(("factor", "words"), [(100, "far above"), (math.nan, "nan")])
def test_weights_that_only_the_last_evaluation_finds_ruined_get_a_warning(factor, words):
    train("run", "rollback", Ruin([40], factor), duration=40, eval={"every": 10})
    assert words in record("run")["warning"]
