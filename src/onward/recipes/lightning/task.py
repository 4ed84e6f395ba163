"""`experiment=lightning`: a task that calls a `LightningModule`'s steps and hooks where Lightning's Trainer would."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature
from typing import Any

import torch

from onward import Data, Hook, InputError, Trainer
from onward.recipes.lightning import data as loaders
from onward.recipes.lightning.attributes import Attributes
from onward.recipes.lightning.optimizers import Schedulers
from onward.recipes.lightning.refusals import check_module, overrides, refuse_hooks
from onward.recipes.lightning.scores import Scores
from onward.recipes.lightning.stand_in import StandIn

_STAGES = {"train": "train", "val": "validation", "test": "test"}
_STEPS = {"train": "training_step"} | {stage: f"{stage}_step" for stage in ("validation", "test", "predict")}


def _count_arguments(step: Any) -> int:
    """A step need not take `batch_idx` and `dataloader_idx`."""
    kinds = [each.kind for each in signature(step).parameters.values()]
    return 3 if Parameter.VAR_POSITIONAL in kinds else kinds.count(Parameter.POSITIONAL_OR_KEYWORD)


class LightningTask(Hook):
    """Owns the order of the module's hooks, and all that it needs to go on exactly."""

    keeps_modes = True  # as Lightning does: a part that came in eval mode stays so, and a frozen norm moves
    forgets_drops = True  # a copy of its state before each batch would cost more than a small model's step

    @staticmethod
    def data_of(source: Any) -> Data:
        """From a data module, or from a module that has its own loaders."""
        if not hasattr(source, "prepare_data_per_node"):
            raise InputError(
                f"The data is a {type(source).__name__}. Give a LightningDataModule or an onward.Data."
            )
        is_module = isinstance(source, torch.nn.Module)
        (check_module if is_module else refuse_hooks)(source)
        source.trainer = StandIn(None if is_module else source)
        before = dict(source.named_parameters()) if is_module else {}
        loaded = loaders.load(source)
        made = dict(source.named_parameters()).keys() - before.keys() if is_module else set()
        vars(loaded.data).update(source=source, made=made, loaded=loaded._replace(data=None))  # type: ignore[arg-type]
        return loaded.data

    @staticmethod
    def set_up(module: Any, data: Data | None) -> None:
        """A module may make layers only now."""
        source = getattr(data, "source", None)
        module.trainer = StandIn(None) if source is None else source.trainer
        if source is not module:
            if data is not None:
                loaders.prepare_data(module)
            module.setup("fit")
        module.configure_model()

    def adapt(self, trainer: Trainer) -> None:
        """Set the module up, before it is put on its device."""
        module: Any = trainer.model
        self._module: Any = module
        check_module(module)
        data = trainer.data
        self._source = getattr(data, "source", None)
        if trainer.settings.seed and getattr(data, "made", None):
            raise InputError(
                f"{type(module).__name__}.setup makes {min(vars(data)['made'])} along with the data, which data_seed "
                "draws, so seed cannot change it. Make the layers in configure_model, which is called next."
            )
        self.set_up(module, data)
        self._stand_in: StandIn = self._module.trainer
        self._scores = Scores(module)
        self._attributes: Any = None
        self._stand_in.configured = Schedulers(module, [], [])
        self._stand_in.attach(trainer, self._scores)
        data.val = data.val if overrides(module, "validation_step") else None
        data.test = data.test if overrides(module, "test_step") else None
        self._steps = {stage: getattr(module, name) for stage, name in _STEPS.items()}
        self._takes = {stage: _count_arguments(step) for stage, step in self._steps.items()}
        if trainer.settings.compile:  # the steps alone, since what is around them changes with each batch
            self._steps = {stage: torch.compile(step, dynamic=False) for stage, step in self._steps.items()}

    def decide(self, trainer: Trainer, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that the module and its loaders decide, where those that are `given` leave them open."""
        settings = trainer.settings
        if overrides(self._module, "configure_optimizers"):
            if "lightning" not in str(settings.optimizer) or settings.components:
                raise InputError(
                    "The module's configure_optimizers decides, so optimizer and components cannot. Leave them out."
                )
        elif "lightning" in str(settings.optimizer):
            raise InputError(
                "The module has no configure_optimizers. Give it one, or choose optimizer=adamw."
            )
        self._asked = given.get("lr"), "constant" not in str(settings.scheduler)
        decided: dict[str, Any] = {"compile": False}
        self._stand_in.round_size = settings.batch_size
        if loaded := getattr(trainer.data, "loaded", None):
            self._stand_in.round_size = whole = loaded.batch_size * trainer.world_size
            size = settings.batch_size if given.get("batch_size") else whole
            decided["batch_size"] = size
            decided["micro_batch_size"] = settings.micro_batch_size or (
                loaded.batch_size if size > whole else None
            )
            decided["drop_last"] = settings.drop_last or loaded.drop_last
            decided["workers"] = settings.workers or loaded.workers
        return decided

    def before_fit(self, trainer: Trainer) -> None:
        module = self._module
        self._schedulers: Schedulers = self._stand_in.configured
        self._stand_in.optimizers[:] = trainer.optimizers
        self._stand_in.lr_scheduler_configs[:] = self._schedulers.configs
        lr, scheduled = self._asked
        groups = self._schedulers.built["groups"]
        rates = [group.get(key) for group in groups for key in ("lr", "initial_lr", "max_lr")]
        if rates and lr is not None and lr not in rates:
            raise InputError(
                f"configure_optimizers sets the rate, so lr={lr} cannot. Set the module's: model.lr={lr}."
            )
        if scheduled and self._stand_in.lr_scheduler_configs:
            raise InputError("configure_optimizers makes a scheduler, so scheduler= cannot. Leave it out.")
        module.to(trainer.device)  # for `self.device`, and the states of metrics
        self._attributes = self._attributes or Attributes(module)
        self._resuming = trainer.state.step > 0
        self._ending: Any = None  # the last batch's `on_train_batch_end`
        self._number = -1  # of the last training batch
        self._owed: int | None = None  # the batch whose plateau schedulers wait for an evaluation of its step
        self._epochs = trainer.state.epoch  # that the other schedulers have been stepped for
        self.logged_names: set[str] = set()
        self._stand_in.stage = "train"
        self._call("on_fit_start")
        self._call("on_train_start")
        self._scores.commit()

    def _call(self, hook: str, *arguments: Any, method: Any = None) -> Any:
        self._module._current_fx_name = hook  # by which `self.log` knows its defaults
        result = (method or getattr(self._module, hook))(*arguments)
        self._module._current_fx_name = None
        return result

    @contextmanager
    def _in_batch(self, size: int) -> Iterator[None]:
        """With no samples, the rank only keeps in step with the others."""
        before = None if size else self._attributes.changed()
        self._scores.size = size
        yield
        self._scores.size = None
        if before is not None:
            self._attributes.take_back(before)

    def _loader(self, name: str, default: int | None = None) -> int | None:
        """A set's `dataloader_idx`, also when it is read alone."""
        loaded = getattr(self._stand_in.onward.data, "loaded", None)
        return loaded.places.get(name) if loaded else default

    def _transferred(self, batch: Any, loader: int) -> Any:
        hook = "on_after_batch_transfer"
        owner = self._source if overrides(self._source, hook) else self._module
        return self._call(hook, batch, loader, method=getattr(owner, hook))

    def _step(self, stage: str, *arguments: Any) -> Any:
        return self._call(_STEPS[stage], *arguments[: self._takes[stage]], method=self._steps[stage])

    def __call__(self, model: Any, batch: Any) -> torch.Tensor | None:
        trainer = self._stand_in.onward
        place = trainer.place
        stage = self._stand_in.stage or "train"
        # An optimizer's closure goes through the batches again.
        if stage == "train" and not 0 <= self._number < place.number:
            self._forget_batches()
            self._attributes.mark()
        self._number = place.number if stage == "train" else -1
        self._end_batch()
        loader = None if stage == "train" else self._loader(place.split, self._places.get(place.split))
        self._scores.loader = loader
        where = [place.number] if loader is None else [place.number, loader]
        with self._in_batch(place.size):
            batch = self._transferred(batch, loader or 0)
            if self._call(f"on_{stage}_batch_start", batch, *where) == -1 and stage == "train":
                raise InputError(
                    "on_train_batch_start cannot end the epoch early. Shorten the sampler instead."
                )
            output = self._step(stage, batch, *where)
        loss: Any = output.get("loss") if isinstance(output, Mapping) else output
        is_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1
        if stage != "train":
            self._ending = place.size, f"on_{stage}_batch_end", output, batch, *where
            self._end_batch()
            self._scores.commit()
            return loss if is_loss else None
        if output is None:
            return None
        if not is_loss:
            raise InputError(
                "training_step must return one number as a tensor, a dict with that as loss, or None."
            )
        outputs = {**(output if isinstance(output, Mapping) else {}), "loss": loss.detach()}
        self._ending = place.size, "on_train_batch_end", outputs, batch, *where
        return self._weighted(loss, place)

    def _weighted(self, loss: torch.Tensor, place: Any) -> torch.Tensor:
        """Lightning gives each batch of an accumulation one share, also a short one, or when the epoch has too few."""
        size = self._stand_in.onward.settings.batch_size
        whole = self._stand_in.round_size
        if place.samples == size or size % whole or not (place.size and loss.requires_grad):
            return loss
        own = min(whole, place.samples - place.start // whole * whole)
        share: float = place.samples * whole / (max(own, place.size) * size)
        return loss.detach() + (loss - loss.detach()) * share

    def _end_batch(self) -> None:
        if self._ending is not None:
            size, *call = self._ending
            self._ending = None
            with self._in_batch(size):
                self._call(*call)

    def before_epoch(self, trainer: Trainer) -> None:
        self._call("on_train_epoch_start")
        self._scores.commit()

    def before_step(self, trainer: Trainer) -> None:
        self._forget_batches()  # if the last were dropped
        self._step_owed()
        if len(self._schedulers.groups()) > len(self._schedulers.built["groups"]):
            raise InputError(
                "A resume cannot follow the optimizer's add_param_group. "
                "Give it all groups in configure_optimizers, and freeze or unfreeze with requires_grad_."
            )

    def _forget_batches(self) -> None:
        self._attributes.settle(counted=False)
        self._ending = None
        self._scores.pending = []
        self._number = -1

    def _step_owed(self) -> None:
        if self._owed is not None:
            self._schedulers.step("step", self._owed, plateaus=True)
        self._owed = None

    @property
    def before_update(self) -> Any:
        """None where there is nothing to do, since the gradients' norm is taken again after it."""
        held = {id(each) for group in self._stand_in.configured.groups() for each in group["params"]}
        # Lightning clips by the norm of what the optimizer holds.
        self._idle = [each for each in self._module.parameters() if held and id(each) not in held]
        clips_idle = self._idle and self._stand_in.onward.settings.clip_norm
        return (
            self._before_update if clips_idle or overrides(self._module, "on_before_optimizer_step") else None
        )

    def _before_update(self, trainer: Trainer) -> None:
        for optimizer in trainer.optimizers:
            self._call("on_before_optimizer_step", optimizer)
        for parameter in self._idle:
            parameter.grad = None

    def after_step(self, trainer: Trainer) -> None:
        place = trainer.place
        self._schedulers.step("step", place.number, plateaus=False)
        if place.last:
            self._step_for_epoch(trainer)
        self._end_batch()
        self._attributes.settle(counted=True)
        self._scores.commit()
        self._owed = place.number
        # A plateau scheduler must see the same on every rank, and the same whatever `log.every` is.
        self._publish("step", of_all_ranks=place.last or self._schedulers.watch_steps)
        if trainer.due(trainer.settings.log.every):
            self._record(self._scores.values("step"))
        self.logged_names.update(self._scores.spans["step"], self._scores.spans["epoch"])
        self._scores.spans["step"] = {}
        self._follow_stop()

    def _step_for_epoch(self, trainer: Trainer) -> None:
        if self._epochs == trainer.state.epoch:
            self._schedulers.step("epoch", self._epochs, plateaus=False)
            self._epochs += 1

    def after_epoch(self, trainer: Trainer) -> None:
        self._forget_batches()
        self._step_owed()
        self._step_for_epoch(trainer)  # if its last batch was dropped
        self._record(self._close("epoch", "on_train_epoch_end"))
        self._schedulers.step("epoch", trainer.state.epoch, plateaus=True)
        self._follow_stop()

    def after_fit(self, trainer: Trainer) -> None:
        if trainer.state.epoch_step:  # after the last save, so that a longer run can go on with this epoch
            self._record(self._close("epoch", "on_train_epoch_end"))
        self._call("on_train_end")
        self._call("on_fit_end")
        for owner in {id(each): each for each in (self._source, self._module) if each is not None}.values():
            owner.teardown("fit")

    def before_scoring(self, names: list[str]) -> None:
        self._places = {name: index for index, name in enumerate(names) if len(names) > 1}
        self._stand_in.stage = stage = _STAGES[names[0].partition("/")[0]].replace("train", "validation")
        self._scores.evaluating = True
        self._scores.spans["evaluation"] = {}
        self._forget_batches()
        self._call(f"on_{stage}_start")
        self._call(f"on_{stage}_epoch_start")

    def after_scoring(self, own: Mapping[str, float]) -> dict[str, float]:
        """The module's names take the place of Onward's `own`."""
        stage = self._stand_in.stage
        self._scores.loader = None
        values = self._close("evaluation", f"on_{stage}_epoch_end")
        self._call(f"on_{stage}_end")
        metrics = {each: float(value) for key, (name, value) in values.items() for each in (name, key)}
        key, returned = next(iter(own.items()))
        # Onward ranks runs by val/loss, unless it is told another name.
        usual = [metrics[name] for name in metrics if "loss" in name.lower()]
        if not metrics or key == self._stand_in.onward.settings.eval.metric:
            metrics.setdefault(key, metrics.get("val_loss", [*usual, returned][0]))
        self._follow_stop()
        self._back_to_training()
        return metrics

    def _back_to_training(self) -> None:
        self._stand_in.stage = "train"
        self._scores.evaluating = False
        self._scores.size = self._scores.loader = None

    def _close(self, span: str, hook: str) -> dict[str, tuple[str, torch.Tensor]]:
        """The hook may read the span's values, and log more."""
        self._scores.commit()
        values = self._publish(span)
        logged = self._scores.spans[span]
        self._scores.spans[span] = {}
        self._call(hook)
        self._scores.commit()
        values |= self._publish(span)
        self._scores.spans[span] |= logged
        self._scores.clear(span)
        return values

    def _publish(self, span: str, *, of_all_ranks: bool = True) -> dict[str, tuple[str, torch.Tensor]]:
        values = self._scores.values(span, of_all_ranks=of_all_ranks)
        for key, (name, value) in values.items():
            self._stand_in.callback_metrics.update({key: value, name: value})
        return values

    def _record(self, values: Mapping[str, tuple[str, torch.Tensor]]) -> None:
        self.logged_names.update(values)
        self._stand_in.onward.log({key: value for key, (_, value) in values.items()})

    def _follow_stop(self) -> None:
        if self._stand_in.should_stop:
            self._stand_in.should_stop = False
            self._stand_in.onward.stop("the module set trainer.should_stop")

    def predict(self, model: Any, batch: Any) -> Any:
        refuse_hooks(model, predicting=True)
        self._stand_in.stage = "predict"
        place = self._stand_in.onward.place
        loader = self._loader(place.split)
        batch = self._transferred(batch, loader or 0)
        try:
            output = self._step("predict", batch, place.number, *([] if loader is None else [loader]))
        except (TypeError, AttributeError):
            if overrides(model, "predict_step") or not isinstance(batch, list | tuple):
                raise
            output = model(batch[0])  # Lightning's own step gives `forward` the labels too
        self._stand_in.stage = "train"
        if isinstance(output, tuple):
            return {f"output_{index}": each for index, each in enumerate(output)}
        return {"output": output} if isinstance(output, list) else output

    def state_dict(self) -> dict[str, Any]:
        self._attributes.settle(counted=False)
        source = self._stand_in.datamodule
        return {
            "attributes": self._attributes.changed(),
            "epoch": self._scores.spans["epoch"],
            "known": self._stand_in.callback_metrics,
            "names": sorted(self.logged_names),
            "data": {type(source).__name__: source.state_dict()} if source else {},
            "schedule": {
                "schedulers": self._schedulers.state_dict(),
                "owed": self._owed,
                "epochs": self._epochs,
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._back_to_training()  # after an evaluation that was cut short
        self._attributes.load(state["attributes"])
        self._scores.spans["epoch"] = dict(state["epoch"])
        # A scheduler needs its score after a rollback too.
        self._stand_in.callback_metrics.update(state["known"])
        self.logged_names.update(state["names"])
        source = self._stand_in.datamodule
        if saved := state["data"].get(type(source).__name__):  # `onward eval` may name other data
            source.load_state_dict(saved)
        if self._resuming:  # else it is a rollback or a look at the best weights, and the schedule goes on
            self._resuming = False
            self._schedulers.load_state_dict(state["schedule"]["schedulers"])
            self._owed = state["schedule"]["owed"]
            self._epochs = state["schedule"]["epochs"]
