"""Lightning modules under Onward, against Lightning's own Trainer on the same batches."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import support
from onward import InputError, Run, Trainer
from onward.launch.ranks import reserved_port
from onward.run import journal
from support import simulated
from support.project import mine
from support.training import Calls, interrupt, pause_at, paused

# Importing Lightning takes seconds, so a fixture does it.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SOURCE = Path(support.__file__).with_name("lit.py")


@pytest.fixture
def lit():
    before = torch.are_deterministic_algorithms_enabled(), dict(os.environ)
    yield importlib.import_module("support.lit")
    torch.use_deterministic_algorithms(before[0])
    os.environ.clear()
    os.environ.update(before[1])


def fit(run, module, data=None, hooks=(), **settings):
    given = {"duration": "3ep", "log": {"every": 1}, "mlflow": {"live": False}, "device": "cpu", **settings}
    trainer = Trainer(module, data, hooks=hooks, run={"dir": run}, **given)
    trainer.fit()
    return trainer


def curves_of(run):
    found = {}
    for entry, _ in journal.read(Run(run)._run.journal):
        for name, value in entry["metrics"].items():
            if not name.startswith(("speed/", "system/")):
                found.setdefault(name, []).append(value)
    return found


def assert_like_lightning(run, weights, curves, exactly=False):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(Run(run).weights(), dict(weights), **tolerance)
    ours = curves_of(run)
    assert curves
    for name, values in curves.items():
        assert ours.get(name) == pytest.approx(values, rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize("schedule", ["none", "epoch", "step", "two", "plateau", "monitor"])
def test_each_form_of_configure_optimizers_gives_lightnings_bits(lit, schedule):
    fit("run", lit.Template(schedule=schedule), lit.Samples())
    expected = lit.under_lightning(lit.Template(schedule=schedule), lit.Samples(), max_epochs=3)
    assert_like_lightning("run", *expected, exactly=True)
    assert len(set(curves_of("run")["lr/default"])) > (schedule != "none")


CASES = {
    "accumulation, with too few batches left": ({"batch_size": 16}, {"accumulate_grad_batches": 4}),
    "a short batch in an accumulation": ({"batch_size": 12}, {"accumulate_grad_batches": 3}),
    "clipped norm": ({"clip_norm": 0.1}, {"gradient_clip_val": 0.1}),
    "clipped values": ({"clip_value": 0.01}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "an end in mid-epoch": ({"duration": 12}, {"max_steps": 12}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [pytest.param("Template", marks=pytest.mark.exhaustive), "Gatherer"])
def test_weights_and_scores_are_lightnings(lit, name, case):
    settings, arguments = CASES[case]
    own = {"schedule": "two", "frequency": 2} if name == "Template" else {}
    fit("run", getattr(lit, name)(**own), lit.Samples(), **settings)
    expected = lit.under_lightning(getattr(lit, name)(**own), lit.Samples(), max_epochs=3, **arguments)
    assert_like_lightning("run", *expected)


def test_a_module_with_its_own_loaders_and_modes_trains_as_under_lightning(lit):
    fit("run", lit.Tutorial())
    weights, curves = lit.under_lightning(lit.Tutorial(), max_epochs=3)
    assert set(curves) == {"loss/dataloader_idx_0", "loss/dataloader_idx_1"}
    assert_like_lightning("run", weights, curves, exactly=True)


def test_a_run_that_ends_in_mid_epoch_logs_that_epoch_and_can_go_on(lit):
    fit("run", lit.Gatherer(), lit.Samples(), duration=8)
    _, curves = lit.under_lightning(lit.Gatherer(), lit.Samples(), max_steps=8)
    assert curves_of("run")["train_loss_epoch"] == pytest.approx(curves["train_loss_epoch"])
    fit("run", lit.Gatherer(), lit.Samples(), duration=12)
    weights, curves = lit.under_lightning(lit.Gatherer(), lit.Samples(), max_steps=12)
    assert_like_lightning("run", weights, {name: curves[name] for name in ("train_loss_epoch", "total")})


@pytest.mark.parametrize("name", [pytest.param("Template", marks=pytest.mark.exhaustive), "Gatherer"])
def test_pauses_anywhere_change_no_bit_and_no_curve(lit, name):
    own = {"schedule": "plateau", "dropout": 0.2} if name == "Template" else {}
    fit("whole", getattr(lit, name)(**own), lit.Samples(shuffle=True))
    for step in (2, 6, 9, 12, 14):
        module = getattr(lit, name)(**own)
        hooks = [pause_at(step)]
        if step == 12:  # in the middle of an evaluation
            hooks = [Calls(after_step=lambda trainer: None)]
            module.on_validation_batch_end = lambda *_, module=module: (
                module.global_step == 12 and interrupt()
            )
        with paused():
            fit("broken", module, lit.Samples(shuffle=True), hooks)
    fit("broken", getattr(lit, name)(**own), lit.Samples(shuffle=True), [pause_at()])
    torch.testing.assert_close(Run("broken").weights(), Run("whole").weights(), rtol=0, atol=0)
    assert curves_of("broken") == curves_of("whole")


def test_a_longer_run_follows_the_longer_schedule(lit):
    fit("run", lit.Template(schedule="step"), lit.Samples(), duration="1ep")
    fit("run", lit.Template(schedule="step"), lit.Samples(), duration="3ep")
    fit("whole", lit.Template(schedule="step"), lit.Samples())
    assert curves_of("run")["lr/default"][6:] == curves_of("whole")["lr/default"][6:]


def test_the_result_is_the_last_weights_unless_a_metric_is_named(lit):
    worst = {"metric": "val/loss", "mode": "max"}
    assert fit("named", lit.Template(), lit.Samples(), eval=worst).state.step == 18
    assert Run("named").step == 6
    fit("plain", lit.Template(), lit.Samples(), eval={"mode": "max"})
    assert Run("plain").step == 18
    module = lit.Template()
    module.load_state_dict(Run("plain").weights())
    inputs, labels = lit.samples(6, 9).tensors
    accuracy = (module(inputs).argmax(1) == labels).float().mean().item()
    assert curves_of("plain")["test/acc"] == [accuracy]


def test_a_dropped_batch_is_in_no_epochs_score(lit):
    class Unlucky(lit.Tutorial):
        def training_step(self, batch):
            self.calls = getattr(self, "calls", 0) + 1
            self.log("calls", float(self.calls), on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(batch) * (torch.nan if self.calls == 6 else 1)

    fit("run", Unlucky(), duration="1ep")
    assert curves_of("run")["calls"] == [1 + 2 + 3 + 4 + 5]


def test_a_dropped_batch_is_in_no_metric_object_and_the_next_has_its_own_index(lit):
    class Picky(lit.Gatherer):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            return None if batch_idx in (2, 5) else output

        def on_train_epoch_end(self):
            self.log("outputs", float(len(self.outputs)))
            self.log("counted", (self.train_metrics["acc"].tp + self.train_metrics["acc"].fn).sum().float())
            self.log("ranked", float(len(torch.cat(self.train_metrics["auc"].target))))

    fit("run", Picky(), lit.Samples(), duration="1ep")
    found = curves_of("run")
    assert found["index"] == [0, 1, 3, 4]
    assert (found["outputs"], found["counted"], found["ranked"]) == ([4], [16], [16])


def test_a_resume_keeps_what_hooks_set_in_layers_hparams_and_helpers(lit):
    class Meter:
        total = 0.0

    class Annealed(lit.Template):
        def __init__(self):
            super().__init__(dropout=0.5)
            self.meter = Meter()
            self.decayed = [self.net[0].weight]

        def on_train_epoch_start(self):
            self.dropout.p /= 2
            self.hparams.frequency += 1

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) + self.decayed[0].square().sum()
            self.meter.total += loss.item()
            self.log("total", self.meter.total)
            return loss / self.hparams.frequency

    fit("whole", Annealed(), lit.Samples(), duration=10)
    with paused():
        fit("broken", Annealed(), lit.Samples(), [pause_at(8)], duration=10)
    fit("broken", Annealed(), lit.Samples(), [pause_at()], duration=10)
    torch.testing.assert_close(Run("broken").weights(), Run("whole").weights(), rtol=0, atol=0)
    assert curves_of("broken") == curves_of("whole")


def test_a_seed_is_refused_for_layers_that_are_made_with_the_data(lit):
    class Late(lit.Tutorial):
        def setup(self, stage):
            self.net = torch.nn.Sequential(torch.nn.Linear(5, 3))

    class Mended(lit.Tutorial):
        setup = lit.Template.setup

        def configure_model(self):
            Late.setup(self, "fit")

    with pytest.raises(InputError, match=r"Late.setup makes net.0.bias.*configure_model"):
        Trainer(Late(), seed=1)
    one, other = (Trainer(Mended(), seed=seed).model.net[0].weight for seed in (1, 2))
    assert not torch.equal(one, other)


def test_the_modules_attributes_are_not_compared_at_every_batch(lit):
    class Table(dict):
        def items(self):
            looks.append(module.global_step)
            return super().items()

    looks = []
    module = lit.Tutorial()
    module.table = Table(a=1)
    fit("run", module, duration=6)
    assert 6 in looks
    assert not {3, 4, 5} & set(looks)


def test_a_closure_ends_each_batch_once(lit):
    class Searching(lit.Tutorial):
        ended = 0
        on_before_optimizer_step = lit.Template.on_before_optimizer_step

        def on_train_batch_end(self, *arguments):
            self.ended += 1

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net.parameters(), 0.1, max_iter=3)

    assert fit("run", Searching(), duration=3).model.ended == 3


def test_the_logger_and_should_stop_reach_the_run(lit):
    class Talker(lit.Template):
        def on_train_epoch_end(self):
            self.logger.experiment.add_image("picture", torch.rand(3, 4, 4), self.global_step)
            self.logger.log_metrics({"steps": self.trainer.estimated_stepping_batches})
            self.trainer.should_stop = self.current_epoch == 1

    assert fit("run", Talker(), lit.Samples()).state.step == 12
    assert curves_of("run")["steps"] == [18, 18]
    assert len(list(Path("run/media/picture").iterdir())) == 2


def test_the_older_package_name_works_and_so_does_onwards_data():
    import pytorch_lightning

    def task(net, batch):
        return net(batch["x"]).square().mean()

    class Small(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = mine.Net()

        def training_step(self, batch, batch_idx):
            return task(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    fit("run", Small(), mine.data(), duration=5)
    plain = {"optimizer": lambda params, lr: torch.optim.SGD(params, lr), "scheduler": "constant", "lr": 0.1}
    net = Small().net
    Trainer(net, mine.data(), task, duration=5, clip_norm=None, mlflow={"live": False}, **plain).fit()
    torch.testing.assert_close(list(Run("run").weights().values()), list(net.state_dict().values()))


def two_optimizers(self):
    return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.net[0], self.net[2])]


def adds_a_group(self):
    self.optimizers().add_param_group({"params": torch.ones(1, requires_grad=True)})


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        (
            {"optimizer_step": lambda self: None},
            {},
            "does not call Odd.optimizer_step.*on_before_optimizer_step",
        ),
        ({"training_epoch_end": lambda self: None}, {}, "Odd.training_epoch_end.*on_train_epoch_end"),
        ({"configure_callbacks": lambda self: []}, {}, "Odd.configure_callbacks.*onward.Hook"),
        ({"automatic_optimization": False}, {}, "automatic_optimization = False.*yields"),
        ({"training_step": lambda self, dataloader_iter: None}, {}, "takes dataloader_iter"),
        ({"configure_optimizers": two_optimizers}, {}, "gives 2 optimizers.*components"),
        ({"configure_optimizers": lambda self: None}, {}, "gives 0 optimizers"),
        ({"on_fit_start": lambda self: self.trainer.checkpoint_callback}, {}, "trainer.checkpoint_callback"),
        ({"on_fit_start": lambda self: self.logger.experiment.add_graph}, {}, "self.logger.add_graph"),
        (
            {"on_fit_start": lambda self: setattr(self.trainer, "limit_val_batches", 0)},
            {},
            "set trainer.limit",
        ),
        (
            {"on_fit_start": lambda self: setattr(self.trainer, "optimizers", [])},
            {},
            "set trainer.optimizers",
        ),
        ({"on_train_epoch_start": adds_a_group}, {}, "add_param_group.*requires_grad"),
        ({"on_train_batch_start": lambda self, batch, index: -1}, {}, "cannot end the epoch"),
        ({"validation_step": lambda self, batch: None}, {}, "monitors val/loss"),
        ({}, {"lr": 0.3}, "model.lr=0.3"),
        ({}, {"optimizer": "sgd"}, "configure_optimizers decides"),
        ({}, {"scheduler": "cosine"}, "makes a scheduler"),
    ],
)
def test_what_is_not_served_is_refused_by_name(lit, members, settings, message):
    module = type("Odd", (lit.Template,), members)(schedule="plateau")
    with pytest.raises(InputError, match=message):
        fit("run", module, lit.Samples(), **settings)


def test_every_hook_of_lightnings_is_called_or_refused(lit):
    from lightning.pytorch.core import hooks

    from onward.recipes.lightning import refusals

    kinds = hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks
    names = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    names -= {*refusals._WAYS, *refusals._IN_PREDICTION}
    names = {name for name in names if not name.endswith("_dataloader")}
    called = set()

    def noting(name):
        return lambda self, *arguments: called.add(name) or getattr(lit.Template, name)(self, *arguments)

    fit(
        "run",
        type("All", (lit.Template,), {name: noting(name) for name in names})(),
        lit.Samples(),
        duration=2,
    )
    assert called == names


@pytest.fixture
def command(project):
    shutil.copy(SOURCE, project.path)

    def words(verb, name, own=(), data=()):
        model = [f"model._target_=lit.{name}", *(f"model.{key}={value}" for key, value in dict(own).items())]
        loaders = ["data._target_=lit.Samples", *(f"data.{key}={value}" for key, value in dict(data).items())]
        return verb, "experiment=lightning", *model, *([] if name == "Tutorial" else loaders)

    return words


RUN = "run.dir=run", "duration=3ep", "log.every=1", "mlflow.live=false"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Template", "Tutorial"])
def test_the_command_trains_as_lightning_does(lit, project, command, name):
    project.onward(*command("train", name), *RUN)
    data = lit.Samples() if name == "Template" else None
    assert_like_lightning("run", *lit.under_lightning(getattr(lit, name)(), data, max_epochs=3), exactly=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "own", "data", "accumulation"),
    [("Template", {"schedule": "plateau"}, {"val": 2}, 1), ("Gatherer", {}, {"train": 24, "val": 12}, 2)],
)
def test_two_ranks_train_as_lightnings_do(project, command, name, own, data, accumulation):
    given = {"max_epochs": 3, "accumulate_grad_batches": accumulation, "gradient_clip_val": 0.3}
    with reserved_port() as port:
        subprocess.run(
            [sys.executable, "lit.py", json.dumps([name, own, data, given, "peer.pt"])],
            env={**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)},
            check=True,
        )
    more = ["batch_size=16"] if accumulation == 2 else []
    project.onward(*command("train", name, own, data), *RUN, "launcher.ranks=2", "clip_norm=0.3", *more)
    assert_like_lightning("run", *torch.load("peer.pt"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "own", "more"),
    [
        ("Template", {"schedule": "plateau", "dropout": 0.2}, ["clip_norm=0.3"]),
        ("Template", {"schedule": "step"}, ["batch_size=8", "spikes.action=rollback"]),
        ("Template", {"schedule": "epoch"}, []),
        ("Tutorial", {}, []),
        ("Gatherer", {}, ["launcher.ranks=2", "data.val=3"]),
    ],
)
def test_each_passes_the_drill(project, command, name, own, more):
    assert "bit for bit" in project.onward(*command("drill", name, own, {"shuffle": True}), *more).text


@pytest.mark.exhaustive
def test_on_an_accelerator_a_resume_finds_all_state_on_the_device(project, command):
    words = *command("train", "Gatherer"), *RUN, "duration=8"
    project.onward(*words, env=simulated.ENVIRONMENT)
    project.onward("resume", "run", "duration=12", env=simulated.ENVIRONMENT)
    project.onward(*words, "duration=12", "run.dir=whole", env=simulated.ENVIRONMENT)
    torch.testing.assert_close(Run("run").weights(), Run("whole").weights(), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_resume_keeps_the_batch_size_on_other_ranks_and_takes_a_new_rate(project, command):
    project.onward(*command("train", "Template"), *RUN, "duration=2", "launcher.ranks=2")
    text = project.onward("resume", "run", "duration=4", "launcher.ranks=1", "model.lr=0.5").text
    assert "Batch size 8," in text
    assert curves_of("run")["lr/default"] == [0.05, 0.05, 0.5, 0.5]
