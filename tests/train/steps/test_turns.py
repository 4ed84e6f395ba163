"""A task that yields, against the usual loop of a DCGAN."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from onward import InputError
from onward.errors import RunError
from support import assert_same, curves, weights
from support.plain_loop import AS_GIVEN, assert_trains_as, batches, data
from support.project import adversaries as gan
from support.training import fit, pause_at, paused

COMPONENTS = {
    "generator": {"match": "generator.*"},
    "discriminator": {"match": "discriminator.*", "lr": 0.02},
}
SETTINGS = {**AS_GIVEN, "optimizer": "adam", "components": COMPONENTS}


def usual_loop(model):
    """Three backward passes and two steps for each batch. The generator runs once."""
    generator = model.generator
    discriminator = model.discriminator
    for_generator = torch.optim.Adam(generator.parameters(), 0.01)
    for_discriminator = torch.optim.Adam(discriminator.parameters(), 0.02)
    losses = []
    for real, noise in batches(9):
        ones = torch.ones(4, 1).double()
        discriminator.zero_grad()
        cross_entropy(discriminator(real), ones).backward()
        fake = generator(noise)
        cross_entropy(discriminator(fake.detach()), 1 - ones).backward()
        for_discriminator.step()
        generator.zero_grad()
        fooled = cross_entropy(discriminator(fake), ones)
        fooled.backward()
        for_generator.step()
        losses.append(fooled.item())
    return losses


@pytest.mark.parametrize(("norm", "micro"), [(True, None), (False, 3)])
def test_two_steps_on_one_batch_equal_the_usual_loop(norm, micro):
    reference = gan.networks(norm)
    losses = usual_loop(reference)
    # A bias before a norm has a gradient of mere rounding, which Adam magnifies.
    assert_trains_as(
        reference, gan.networks(norm), gan.task, tolerance=1e-7, micro_batch_size=micro, **SETTINGS
    )
    found = curves("run")
    assert list(found["train/generator_loss"].values()) == pytest.approx(losses)
    expected = {name: value.item() for name, value in gan.task(reference.eval(), data().val.tensors)}
    assert found["val/generator_loss"][9] == pytest.approx(expected["generator"])
    assert found["val/loss"][9] == pytest.approx(sum(expected.values()))
    assert found["train/loss"][9] == pytest.approx(losses[-1] + found["train/discriminator_loss"][9])


def test_turns_draw_their_own_noise_and_resume_exactly():
    def critic_twice(model, batch):
        for _ in range(2):
            noise = torch.randn_like(batch[1])
            drawn.append(noise.sum().item())
            turns = gan.task(model, (batch[0], noise))
            yield next(turns)
        yield next(turns)

    drawn = []
    late = {**COMPONENTS, "generator": {"match": "generator.*", "start_after": 2}}
    settings = {**SETTINGS, "scheduler": "cosine", "components": late, "clip_norm": 0.1}
    fit("unbroken", gan.networks(True), data(), critic_twice, **settings)
    assert drawn[0] != drawn[1]
    with paused():
        fit("broken", gan.networks(True), data(), critic_twice, [pause_at(4)], **settings)
    fit("broken", gan.networks(True), data(), critic_twice, **settings)
    assert_same("broken", "unbroken")


def test_a_later_turn_that_is_not_finite_is_skipped_up_to_the_cap():
    def spoilt(model, batch):
        for name, value in gan.task(model, batch):
            yield name, value * (math.nan if name == "generator" else 1)

    model = gan.networks()
    with pytest.raises(RunError, match="3 updates in a row"):
        fit("run", model, data(), spoilt, non_finite_retries=2, **SETTINGS)
    torch.testing.assert_close(model.generator.state_dict(), gan.networks().generator.state_dict())


@pytest.mark.parametrize(
    ("turn", "settings", "words"),
    [
        (lambda value, size: value, {}, "name and its loss"),
        (lambda value, size: ("generater", value), {}, "Did you mean generator"),
        (lambda value, size: (list(COMPONENTS)[size == 3], value), {"micro_batch_size": 3}, "order"),
        (lambda value, size: ("generator", value), {"optimizer": torch.optim.LBFGS}, "again"),
        (lambda value, size: ("generator", value), {"compile": True}, "compile=false"),
    ],
)
def test_turns_that_cannot_work_are_refused(turn, settings, words):
    class Task(nn.Module):
        def forward(self, model, batch):
            yield turn(model.generator(batch[1]).square().mean(), len(batch[1]))

    with pytest.raises(InputError, match=words):
        fit("run", gan.networks(), data(), Task(), **{**SETTINGS, **settings})


@pytest.mark.slow
def test_two_ranks_take_turns_as_one_does(project):
    (project / "conf/experiment/turns.yaml").write_text(
        "# @package _global_\ndefaults: [tiny]\nprecision: fp64\nbatch_size: 8\nmicro_batch_size: 2\n"
        "components: {generator: {match: 'generator.*'}, discriminator: {match: 'discriminator.*'}}\n"
    )
    words = [
        "experiment=turns",
        "model._target_=adversaries.networks",
        "task._target_=adversaries.task",
        "data._target_=adversaries.data",
    ]
    project.onward("train", *words, "run.dir=one")
    for run, more in (("two", []), ("norms", ["model.norm=true"])):
        for rank in project.start_ranks(2, "train", *words, f"run.dir={run}", *more):
            rank.wait()
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=1e-10)
    assert curves("two")["val/loss"] == pytest.approx(curves("one")["val/loss"])
