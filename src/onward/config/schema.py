"""Every setting of a run, with its type, default and line of help."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onward.config import direction
from onward.config.fields import setting
from onward.config.launcher import LauncherSettings
from onward.config.spans import Span
from onward.errors import InputError

# Changing these on resume changes at most rounding.
FREE_KEYS = (
    "log",
    "checkpoint",
    "workers",
    "launcher",
    "strategy",
    "run",
    "mlflow",
    "mirrors",
    "watchdog",
    "memory",
    "search",
    "eval.check",
)
# The groups that build the objects that a `Trainer` is given. `vars` and `paths` only feed interpolations.
OBJECT_KEYS = ("model", "data", "task", "hooks", "vars", "paths")
NO_VALIDATION = (
    "search.rungs compares runs by eval.metric, but the data has no validation set. "
    "Give Data a val, or leave out search.rungs."
)


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in OBJECT_KEYS}


@dataclass(frozen=True)
class ComponentSettings:
    """One named part of the model: its parameters, its optimizer, and when it trains."""

    match: list[str] = setting(None, "A glob on parameter names, or a list of them.")
    lr: float | None = setting(None, "Peak learning rate. Null: the run's.", least=0)
    weight_decay: float | None = setting(None, "Weight decay. Null: the optimizer's.", least=0)
    optimizer: Any = setting(None, "An option's name, or inline. Null: the run's.")
    scheduler: Any = setting(None, "A scheduler that spans this component's window. Null: follow the run's.")
    start_after: Span | None = setting(None, "Frozen until this span from the run's start.")
    stop_after: Span | None = setting(None, "Frozen from this span from the run's start.")


@dataclass(frozen=True)
class InitSettings:
    """The weights that a run starts from."""

    path: str | None = setting(
        None, "Starting weights: a finished run or sweep, a checkpoint, a .safetensors or a .pt file."
    )
    checkpoint: str | None = setting(None, "Of that run: `best`, `latest` or a step. Null: its result.")
    strict: bool = setting(True, "False: load what matches, and list the rest.")


@dataclass(frozen=True)
class LogSettings:
    """The recording of training metrics."""

    every: Span | None = setting(10, "How often training metrics are recorded.", positive=True)


@dataclass(frozen=True)
class EvalSettings:
    """When to evaluate, and what counts as best."""

    every: Span | None = setting("25%", "How often to evaluate. It also runs at the end.", positive=True)
    batches: int | None = setting(None, "Batches of `batch_size` from each set. Null: all.", positive=True)
    metric: str = setting("val/loss", "The metric that defines the best checkpoint and ranks a sweep.")
    mode: direction.Mode = setting(
        None,
        "Whether a low (`min`) or high (`max`) value is best. Null: what the metric's name says.",
        if_null=lambda given: direction.required(given["metric"], "eval"),
    )
    at_start: bool = setting(False, "Also evaluate before the first update.")
    check: bool = setting(True, "Try two batches after the first update, so that mistakes show at once.")


@dataclass(frozen=True)
class CheckpointSettings:
    """When to save, and what to keep."""

    every: list[Span] = setting("10min", "How often to save: a span or a list of them.", positive=True)
    keep_last: int | None = setting(2, "How many of the newest to keep. Null: all.", positive=True)
    keep_best: int = setting(
        1,
        "How many of the best to keep. An evaluation among them saves. Null: 1, or 0 if eval.metric is null.",
        least=0,
    )
    keep_every: Span | None = setting(
        None, "Save at this interval too, and keep those until `onward clean`.", positive=True
    )


@dataclass(frozen=True)
class MemorySettings:
    """Ways to fit a large model."""

    blocks: list[str] = setting(
        None, "Globs on the module names to shard and recompute. Null: repeated layers."
    )
    recompute: bool = setting(False, "Recompute each block's activations in the backward pass.")
    meta_init: bool = setting(False, "Build the model on the meta device, then fill it one block at a time.")
    shard_ranks: int | None = setting(
        None,
        "Under `hsdp`, the ranks that one replica is sharded over. Null: those of a node.",
        positive=True,
    )


@dataclass(frozen=True)
class SearchSettings:
    """Which settings a sweep tries, and which of them it gives up early."""

    trials: int | None = setting(
        None, "Draw this many settings from the swept values. Null: the whole grid.", positive=True
    )
    seed: int = setting(0, "The seed of the draw.", least=0)
    rungs: list[Span] = setting(
        [], "Spans at which all runs are compared, and only the best go on.", positive=True
    )
    reduction: float = setting(3, "One setting in this many goes on from a rung.")
    repeats: list[str] = setting(
        ["seed"], "Keys whose values are repeats of one setting, ranked by their mean."
    )

    def __post_init__(self) -> None:
        if self.reduction <= 1:
            raise InputError(
                f"search.reduction={self.reduction:g} would prune nothing. Set it above 1, as in 3."
            )

    @property
    def is_asked_for(self) -> bool:
        return self.trials is not None or bool(self.rungs)


@dataclass(frozen=True)
class SpikeSettings:
    """What counts as a spike in the loss, and what is done about one."""

    action: Literal["warn", "skip", "rollback"] = setting(
        "warn", "`warn`, `skip` the batch, or `rollback`: skip, and go back when that does not help."
    )
    sigma: float = setting(
        6, "A spike is a loss or gradient norm this many deviations above the window's mean.", positive=True
    )
    window: int = setting(128, "Updates that the mean and deviation are taken over.", least=4)
    rollbacks: int = setting(3, "How often to go back before the run fails.", least=0)
    lr_factor: float = setting(1.0, "Each rollback multiplies the learning rate by this.", positive=True)

    def __post_init__(self) -> None:
        if self.lr_factor > 1:
            raise InputError(
                f"spikes.lr_factor={self.lr_factor:g} would raise the rate after a rollback. Use 1 or less, as in 0.5."
            )


@dataclass(frozen=True)
class RunSettings:
    """Where the run directory is."""

    name: str | None = setting(None, "The folder under `run.root`. Null: the experiment's or model's name.")
    root: str | None = setting(None, "Where runs go. Null: `ONWARD_RUNS`, else `runs`.")
    dir: str | None = setting(None, "This very directory is the run (or sweep): start it or resume it.")

    def __post_init__(self) -> None:
        parts = [] if self.name is None else self.name.split("/")
        if any(not p.isprintable() or p in ("", ".", "..") or len(p.encode()) > 200 for p in parts):
            raise InputError(
                f"run.name={self.name!r} cannot name a folder inside run.root. "
                "Use a short, plain name; run.dir places a run elsewhere."
            )


@dataclass(frozen=True)
class MlflowSettings:
    """Where the mirror writes, and what it uploads."""

    uri: str | None = setting(None, "Null: `MLFLOW_TRACKING_URI`, else `mlflow.db` in the launch directory.")
    experiment: str | None = setting(None, "The MLflow experiment. Null: `run.name`.")
    checkpoints: Literal["none", "weights", "full"] = setting(
        "weights", "What to upload: `none`, `weights` (best and last, under a size limit) or `full`."
    )
    live: bool | None = setting(None, "Mirror while training. Null: yes, except to SQLite on a network disk.")


@dataclass(frozen=True)
class Settings:
    """Everything in a config but the objects that it builds."""

    lr: float = setting(
        1e-3, "Peak learning rate. Null: a Lightning module's own.", least=0, if_null=lambda given: 1e-3
    )
    seed: int = setting(0, "Seeds the starting weights, the order of the samples and training.", least=0)
    data_seed: int | None = setting(
        None, "Seeds the building of the data, and so a split. Null: that of `init.path`, or else 0.", least=0
    )
    duration: Span = setting(1000, "The run ends here, or when every component has stopped.", positive=True)
    batch_size: int = setting(
        32,
        "Samples per update, over all ranks. Null: a Lightning loader's on each.",
        positive=True,
        if_null=lambda given: 32,
    )
    micro_batch_size: int | Literal["auto"] | None = setting(
        None,
        "Samples per forward pass. Null: the batch split evenly over the ranks. `auto`: halved until it fits.",
        positive=True,
    )
    drop_last: bool = setting(False, "Leave out each epoch's short last batch.")
    clip_norm: float | None = setting(1.0, "Clip the gradient's norm to this. Null: off.", positive=True)
    clip_value: float | None = setting(None, "Then clip each element to this. Null: off.", positive=True)
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = setting(
        "auto",
        "`fp32`, `bf16`, `fp16`, `fp64`, or `auto`: on CUDA bf16 if it has it, else fp16; fp32 elsewhere.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "`cpu`, `cuda`, `mps`, or `auto` to find one."
    )
    compile: bool = setting(False, "Run the task and model through `torch.compile`.")
    deterministic: bool = setting(True, "Use deterministic kernels. An operation without one warns.")
    workers: int = setting(0, "Loader processes for each rank.", least=0)
    strategy: Any = setting(
        "ddp", "`ddp`, `elastic`, `fsdp`, `hsdp`, `single`, or any `onward.Strategy` by `_target_`."
    )
    non_finite_retries: int | None = setting(
        10, "Batches in a row that may be dropped before the run fails. Null: no cap.", least=0
    )
    watchdog: Span | None = setting(
        "30min", "Dump stacks and fail after this long without progress. Null: never.", positive=True
    )
    optimizer: Any = setting("adamw", "`adamw`, `adam`, `sgd`, `muon`, or any optimizer class by `_target_`.")
    scheduler: Any = setting(
        "cosine", "`cosine`, `linear`, `constant`, `inverse_sqrt`, `wsd`, `plateau`, or any `LRScheduler`."
    )
    components: dict[str, ComponentSettings] = setting({}, "Named parts of the model.")
    init: InitSettings = setting({}, "Starting weights.")
    log: LogSettings = setting({}, "Training metrics.")
    eval: EvalSettings = setting({}, "Evaluation.")
    checkpoint: CheckpointSettings = setting({}, "Checkpoints.")
    memory: MemorySettings = setting({}, "Large models.")
    spikes: SpikeSettings = setting({}, "Loss spikes and divergence.")
    search: SearchSettings = setting({}, "Random trials and pruning, in a sweep.")
    run: RunSettings = setting({}, "The run directory.")
    mlflow: MlflowSettings = setting({}, "Tracking.")
    mirrors: list[Any] = setting([], "Trackers beside MLflow: `tensorboard`, `wandb` or a `_target_`.")
    launcher: LauncherSettings = setting({}, "Where the run executes.")

    def __post_init__(self) -> None:
        if self.duration.unit == "percent":
            raise InputError(
                f"duration={self.duration} is a share of itself. Write updates, epochs or a time."
            )
        if self.watchdog and self.watchdog.unit != "seconds":
            raise InputError(f"watchdog={self.watchdog} must be a time, such as 30min.")
        for name, component in self.components.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"{name!r} cannot name a component. Use letters, digits, _ and -.")
            if name == "default" and component.match:
                raise InputError(
                    "components.default takes what no other matches. Remove its match, or rename it."
                )
            if name != "default" and not component.match:
                raise InputError(
                    f"components.{name} has no match. Give it a glob on parameter names, as in head.*"
                )
