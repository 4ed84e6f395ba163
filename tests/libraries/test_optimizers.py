"""Optimizers and schedulers of other libraries, as their users call them. `make test-timm` runs timm's."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from support import assert_same, curves, weights
from support.plain_loop import AS_GIVEN, assert_trains_as, data, loss, network, plain_loop
from support.training import fit, pause_at, paused


def assert_paused_run_trains_as(reference, build=network, task=loss, **settings):
    settings = {**AS_GIVEN, **settings}
    for step in (3, 5):
        with paused():
            fit("run", build(), data(), task, [pause_at(step)], **settings)
    assert_trains_as(reference, build(), task, **settings)
    fit("unbroken", build(), data(), task, **settings)
    assert_same("run", "unbroken")


def test_sam():
    library = pytest.importorskip("pytorch_optimizer")
    reference = network(norm=True)
    theirs = library.SAM(reference.parameters(), torch.optim.SGD, lr=1e-2, momentum=0.9)
    plain_loop(reference, theirs, torch.optim.lr_scheduler.ExponentialLR(theirs, 0.8).step, closure="second")
    assert_paused_run_trains_as(
        reference,
        lambda: network(norm=True),
        optimizer={"_target_": "pytorch_optimizer.SAM", "base_optimizer": "torch.optim.SGD", "momentum": 0.9},
        scheduler={"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.8},
    )


def test_lookahead():
    library = pytest.importorskip("pytorch_optimizer")
    reference = network()
    theirs = library.Lookahead(torch.optim.Adam(reference.parameters(), 1e-2), k=2)
    plain_loop(reference, theirs, torch.optim.lr_scheduler.ExponentialLR(theirs, 0.8).step)
    assert_paused_run_trains_as(
        reference,
        optimizer={"_target_": "pytorch_optimizer.Lookahead", "optimizer": "adam", "k": 2},
        scheduler={"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.8},
    )


def test_create_optimizer():
    library = pytest.importorskip("pytorch_optimizer")
    arguments = {"optimizer_name": "lion", "weight_decay": 0.1, "use_lookahead": True}
    reference = network()
    plain_loop(reference, library.create_optimizer(reference, lr=1e-2, **arguments))
    assert_paused_run_trains_as(reference, optimizer={"_target_": library.create_optimizer, **arguments})


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "ScheduleFreeWrapper"])
def test_schedule_free(name):
    target = getattr(pytest.importorskip("schedulefree"), name)
    reference = network()
    if name == "ScheduleFreeWrapper":
        arguments = {"base": "torch.optim.SGD"}
        theirs = target(torch.optim.SGD(reference.parameters(), 1e-2))
    else:
        arguments = {"warmup_steps": 2}
        theirs = target(reference.parameters(), 1e-2, **arguments)
    theirs.train()
    plain_loop(reference, theirs)
    theirs.eval()
    assert_paused_run_trains_as(reference, optimizer={"_target_": f"schedulefree.{name}", **arguments})
    assert curves("run")["val/loss"][9] == pytest.approx(
        loss(reference, data().val.tensors).item(), abs=1e-12
    )


def test_schedule_free_by_closure():
    target = pytest.importorskip("schedulefree").AdamWScheduleFreeClosure
    reference = network()
    plain_loop(reference, target(reference.parameters(), 1e-2), closure=True)
    assert_paused_run_trains_as(reference, optimizer=target)


def transformer():
    from timm.models.vision_transformer import VisionTransformer

    torch.manual_seed(0)
    sizes = {"img_size": 2, "patch_size": 1, "in_chans": 1, "num_classes": 1, "embed_dim": 8, "num_heads": 2}
    return VisionTransformer(depth=2, qkv_bias=False, **sizes).double()


def on_pictures(model, batch):
    return nn.functional.mse_loss(model(batch[0].view(-1, 1, 2, 2)), batch[1])


LAYER_DECAY = {"opt": "lookahead_adamw", "weight_decay": 0.05, "layer_decay": 0.5}


@pytest.mark.parametrize("by_epoch", [True, False])
def test_timm_layer_decay_under_its_own_scheduler(by_epoch):
    pytest.importorskip("timm")
    from timm.optim import create_optimizer_v2
    from timm.scheduler import create_scheduler_v2

    arguments = {"num_epochs": 3, "warmup_epochs": 1, "step_on_epochs": by_epoch}
    reference = transformer()
    optimizer = create_optimizer_v2(reference, lr=1e-2, **LAYER_DECAY)
    scheduler, _ = create_scheduler_v2(optimizer, updates_per_epoch=3, **arguments)
    updates = iter(range(1, 10))
    epochs = iter(range(1, 4))
    plain_loop(
        reference,
        optimizer,
        lambda: scheduler.step_update(next(updates)),
        lambda: scheduler.step(next(epochs)),
        task=on_pictures,
    )
    assert_paused_run_trains_as(
        reference,
        transformer,
        on_pictures,
        optimizer={"_target_": "timm.optim.create_optimizer_v2", **LAYER_DECAY},
        scheduler={"_target_": "timm.scheduler.create_scheduler_v2", **arguments, "num_epochs": "100%"},
    )


@pytest.mark.parametrize("own_scheduler", [True, False])
def test_timm_layer_decay_is_applied_once_under_any_scheduler(own_scheduler):
    pytest.importorskip("timm")
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    reference = transformer()
    optimizer = create_optimizer_v2(reference, lr=1e-2, **LAYER_DECAY)
    scheduler = CosineLRScheduler(optimizer, 9, t_in_epochs=False)
    updates = iter(range(1, 10))
    plain_loop(reference, optimizer, lambda: scheduler.step_update(next(updates)), task=on_pictures)
    theirs = {"_target_": CosineLRScheduler, "t_initial": "3ep", "t_in_epochs": False}
    settings = {
        "optimizer": {"_target_": create_optimizer_v2, **LAYER_DECAY},
        "scheduler": theirs if own_scheduler else {"warmup": 0},
    }
    assert_trains_as(reference, transformer(), on_pictures, **settings)


def test_timm_models_name_what_is_not_decayed():
    pytest.importorskip("timm")
    from timm.optim import create_optimizer_v2

    reference = transformer()
    plain_loop(reference, create_optimizer_v2(reference, "adamw", 1e-2, weight_decay=0.5), task=on_pictures)
    assert_trains_as(reference, transformer(), on_pictures, optimizer={"weight_decay": 0.5})


DRILLS = {
    "pytorch_optimizer": "optimizer._target_=pytorch_optimizer.SAM +optimizer.base_optimizer=torch.optim.AdamW",
    "schedulefree": "optimizer._target_=schedulefree.AdamWScheduleFree scheduler=constant",
    "timm": "optimizer._target_=timm.optim.create_optimizer_v2 +optimizer.opt=lookahead_adamw "
    "scheduler._target_=timm.scheduler.CosineLRScheduler +scheduler.t_initial=100%",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", DRILLS)
def test_the_drill_passes(library, project):
    pytest.importorskip(library)
    project.onward("drill", "experiment=tiny", *DRILLS[library].split())


@pytest.mark.slow
def test_schedule_free_on_shards_resumes_and_exports_the_scored_weights(project):
    pytest.importorskip("schedulefree")
    words = [*DRILLS["schedulefree"].split(), "precision=fp64", "model.dropout=0", "data.noise=0"]
    project.train("one", *words)
    sharded = [*words, "strategy=fsdp", "+hooks.trouble.at.step6=TERM"]
    project.ranks(2, "two", *sharded, code=143)
    project.ranks(2, "two", *sharded)
    project.onward("export", "two", "two.safetensors")
    torch.testing.assert_close(
        load_file(project / "two.safetensors"), weights("one", "best"), rtol=0, atol=1e-9
    )
    assert curves("two")["val/loss"] == pytest.approx(curves("one")["val/loss"])
