"""What a module finds as `self.trainer` and `self.logger`. Whatever else it asks of them is refused by name."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives

from onward import InputError, Trainer


class _Narrow:
    """Not an AttributeError, which `getattr` with a default, and a module's properties, would swallow."""

    _title: str
    _way: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(f"Onward does not serve {self._title}.{name}. {self._way}")


class Logger(_Narrow):
    """Its `experiment` is itself, with the plainest calls of TensorBoard's writer. All go to the current step."""

    _title = "self.logger"
    _way = "Give numbers, text and images to self.logger.log_metrics({...}), and choose dashboards with mirrors=."

    def __init__(self, trainer: "StandIn") -> None:
        self._trainer = trainer
        self.experiment = self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._trainer.onward.log(metrics)

    def _add(self, tag: str, value: Any, global_step: int | None = None) -> None:
        self.log_metrics({tag: value})

    add_scalar = add_text = add_image = add_figure = _add


class Strategy(_Narrow):
    """The collectives behind `self.all_gather`, and the optimizer behind `self.optimizers()`."""

    _title = "trainer.strategy"
    _way = "Use torch.distributed, and choose the strategy with strategy=."

    def __init__(self, optimizers: list[Any]) -> None:
        self._lightning_optimizers = optimizers

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            dist.barrier()

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return tensor
        gather: Any = collectives.all_gather
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            return torch.stack(gather(tensor.contiguous(), group))

    def reduce(self, tensor: torch.Tensor, group: Any = None, reduce_op: str = "mean") -> torch.Tensor:
        ways: dict[str, Any] = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}
        if reduce_op not in ways:
            raise InputError(f"trainer.strategy.reduce takes {', '.join(ways)}. Use torch.distributed.")
        reduced: torch.Tensor = ways[reduce_op](
            self.all_gather(tensor[None], group).flatten(0, -tensor.ndim - 1), 0
        )
        return reduced


class StandIn(_Narrow):
    """Owns what Lightning's Trainer would know. The counters are read from Onward's, once there is one."""

    _title = "trainer"
    _way = "Settings are in the config, and a hook (onward.Hook) has the state, the data and the optimizers."
    barebones = sanity_checking = fast_dev_run = False
    progress_bar_callback = None
    is_distributed = True

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_global_zero = not self.global_rank
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.configured: Any = None  # those two, as they were last built
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self.strategy = Strategy(self.optimizers)
        self.logger = Logger(self)
        self.loggers = [self.logger]
        self.should_stop = False
        self.stage: str | None = None
        self.round_size = 0  # the samples of one of the loader's batches on every rank
        self._onward: Trainer | None = None
        # `self.log` checks its arguments and fills in the defaults, and then hands them to `_results`.
        self._results: Any = None
        self._logger_connector = self._accelerator_connector = self

    def __setattr__(self, name: str, value: Any) -> None:
        settable = name.startswith("_") or name in ("should_stop", "stage", "configured", "round_size")
        if not settable and "_onward" in vars(self):
            raise InputError(f"A module cannot set trainer.{name} under Onward. {self._way}")
        vars(self)[name] = value

    def should_reset_tensors(self, hook: str) -> bool:
        return False

    def attach(self, trainer: Trainer, results: Any) -> None:
        self._onward = trainer
        self._results = results

    @property
    def onward(self) -> Trainer:
        if self._onward is None:
            raise InputError(
                "In setup() and the loaders, the trainer knows only its ranks and the data module. "
                "Ask for the rest in configure_optimizers or on_fit_start."
            )
        return self._onward

    def _updates(self, span: Any, name: str) -> int:
        if (count := self.onward.count_updates(span)) is None:
            raise InputError(
                f"trainer.{name} is unknown before training, for this duration and data. "
                "Give duration in updates, or in epochs of a dataset that has a length."
            )
        return count

    current_epoch = property(lambda self: self._onward.state.epoch if self._onward else 0)
    global_step = property(lambda self: self._onward.state.step if self._onward else 0)
    local_rank = property(lambda self: int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))))
    num_nodes = property(lambda self: self.onward.settings.launcher.nodes_for(self.world_size))
    num_devices = property(lambda self: self.world_size // self.num_nodes)
    log_dir = default_root_dir = property(lambda self: str(self.onward.run_dir))
    logged_metrics = property(lambda self: self.callback_metrics)
    model = lightning_module = property(lambda self: self.onward.model)
    training = property(lambda self: self.stage == "train")
    validating = property(lambda self: self.stage == "validation")
    testing = property(lambda self: self.stage == "test")
    predicting = property(lambda self: self.stage == "predict")
    accumulate_grad_batches = property(
        lambda self: math.ceil(self.onward.settings.batch_size / self.round_size)
    )

    @property
    def estimated_stepping_batches(self) -> int:
        return self._updates(self.onward.settings.duration, "estimated_stepping_batches")

    max_steps = estimated_stepping_batches

    @property
    def max_epochs(self) -> int:
        duration = self.onward.settings.duration
        if duration.unit == "epochs":
            return math.ceil(duration.amount)
        return math.ceil(self._updates(duration, "max_epochs") / self._updates("1ep", "max_epochs"))
