"""Builds the user's objects from a resolved config."""

import inspect
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from onward.backend import seeds
from onward.checkpoint import huggingface, init_weights, layout, result
from onward.checkpoint.reader import CheckpointReader, data_seed_of, tokenizer_of
from onward.config import fields, targets
from onward.config.schema import Settings, settings_in
from onward.data.dataset import Data
from onward.errors import InputError
from onward.parallel import strategy
from onward.run import files
from onward.run.checkpoints import DamagedError
from onward.run.directory import Run
from onward.tracking.mlflow import calls
from onward.train.hook_runner import is_self_contained
from onward.train.scoring import changes_in
from onward.train.trainer import Hook, Trainer

log = logging.getLogger(__name__)

_RESERVED = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


class Origin(NamedTuple):
    """What data is built with so that it fits weights that were trained before."""

    seed: int
    tokenizer: str | None = None
    class_names: Any = None
    model_info: Mapping[str, Any] = {}  # what the run's checkpoint tells its model
    source: init_weights.Source | None = None  # of `init.path`, closed, if the run has no checkpoint yet


def check_node(node: Any, key: str, *, complete: bool = True) -> None:
    """Refuse a `_target_`, at any depth, that does not import or whose arguments do not fit."""
    if isinstance(node, Mapping) and "_target_" in node:
        given = [name for name in node if name not in _RESERVED]
        whole = complete and not node.get("_partial_") and not node.get("_args_")
        targets.check_arguments(
            targets.locate(node["_target_"], key), given, key, supplied=() if whole else None
        )
        if node.get("_recursive_") is False:
            return
    children = (
        node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list) else ()
    )
    for name, child in children:
        check_node(child, f"{key}.{name}")


def target_of(config: Mapping[str, Any], key: str) -> Callable[..., Any]:
    node = config.get(key)
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise InputError(
            f"{key} has no _target_. Give its file in conf/{key} a line such as `_target_: mine.Name`."
        )
    return targets.locate(node["_target_"], key)


def _make(node: Mapping[str, Any], key: str, seed: int, **supplied: Any) -> Any:
    """Each object has a random stream of its own, so that adding a hook cannot change the model."""
    node = {name: value for name, value in node.items() if name not in supplied}
    check_node(node, key, complete=False)
    torch.manual_seed(number := seeds.derive(seed, "build", key))
    seeds.apply(number)
    try:
        with calls.routed_to(None):
            return targets.instantiate(node, key, supplied)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise InputError(f"{key} cannot read {cause}. Check the paths under {key}.") from None
    except (TypeError, ValueError) as error:
        if not isinstance(error, InputError):
            _refuse_text_for_numbers(node, key)
        raise


def _refuse_text_for_numbers(node: Mapping[str, Any], key: str) -> None:
    """Asked only after a failure, since a parameter with a number for its default may also take text."""
    for name, each in targets.parameters(targets.locate(node["_target_"], key)).items():
        numeric = type(each.default) in (int, float) or each.annotation in (int, float, "int", "float")
        if numeric and isinstance(node.get(name), str):
            raise InputError(
                f"{key}.{name}={node[name]} must be a number. Write it in digits, as in 1000 or 1e-3."
            )


def data_adapter(config: Mapping[str, Any]) -> Callable[[Any], Data] | None:
    """A task's `data_of`, which takes what `data` builds, or else the model."""
    return getattr(target_of(config, "task"), "data_of", None) if "task" in config else None


def build_data(config: Mapping[str, Any], origin: Origin) -> Data:
    adapter = data_adapter(config)
    if adapter and not config.get("data"):
        model = build_model(config, config["seed"], {})
        seeds.apply(seeds.derive(origin.seed, "build", "data"))
        return adapter(model)
    takes = targets.parameters(target_of(config, "data"))
    offered = {"tokenizer_json": origin.tokenizer, "class_names": origin.class_names}
    supplied = {name: value for name, value in offered.items() if value is not None and name in takes}
    data = _make(config["data"], "data", origin.seed, **supplied)
    if adapter and not isinstance(data, Data):
        return adapter(data)
    if not isinstance(data, Data):
        Data(data)  # has better advice for a DataLoader
        raise InputError(
            f"data._target_ made a {type(data).__name__}. Return onward.Data(train, val), "
            "or use `_target_: onward.Data` with the dataset under `train`."
        )
    return data


def build_model(config: Mapping[str, Any], seed: int, info: Mapping[str, Any], *, meta: bool = False) -> Any:
    takes = targets.parameters(target_of(config, "model"))
    node = config["model"]
    supplied = {name: value for name, value in info.items() if name in takes and node.get(name) is None}
    given = node.get("vocab_size")
    needed = info.get("vocab_size")
    if isinstance(given, int) and isinstance(needed, int) and given < needed:
        raise InputError(
            f"model.vocab_size={given} is less than the data's {needed}. Leave it out to take the data's."
        )
    if not meta:
        return _make(node, "model", seed, **supplied)
    with torch.device("meta"), _NoDraws(), warnings.catch_warnings():
        # torch only warns that it drops the weights. transformers raises an error.
        warnings.filterwarnings("error", ".*copying from a non-meta parameter")
        try:
            return _make(node, "model", seed, **supplied)
        except (UserWarning, RuntimeError) as error:
            if "from a non-meta parameter" in str(error) or "meta device context manager" in str(error):
                raise InputError(
                    "memory.meta_init would replace the weights that the model loads with random ones. "
                    "Turn it off, or load them with init.path."
                ) from None
            raise


class _NoDraws(TorchFunctionMode):
    """Drawing normals for a meta tensor does nothing, but imports the compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.nn.init.normal_, torch.Tensor.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **(kwargs or {}))


def build_task(config: Mapping[str, Any], seed: int) -> Any:
    target = target_of(config, "task")
    node = config["task"]
    unfilled = [
        name
        for name, each in targets.parameters(target).items()
        if each.default is each.empty and name not in node
    ]
    # A function of (model, batch) is the task itself; any other makes one.
    return _make(
        {**node, "_partial_": True} if inspect.isfunction(target) and len(unfilled) >= 2 else node,
        "task",
        seed,
    )


def hook_nodes(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("hooks") or {}, Mapping):
        raise InputError(
            "hooks must be chosen as a group. In a config file, write `override /hooks: [...]` under defaults."
        )
    hooks = {f"hooks.{name}": node for name, node in (config.get("hooks") or {}).items() if node is not None}
    for key, node in hooks.items():
        if not isinstance(node, Mapping) or "_target_" not in node:
            raise InputError(
                f"{key} has no _target_. Choose it with hooks=[{key[6:]}], or set {key}._target_."
            )
    return hooks


def build_hooks(config: Mapping[str, Any], seed: int) -> dict[str, Any]:
    return {key[6:]: _make(node, key, seed) for key, node in hook_nodes(config).items()}


def check_metric(name: str, task: Any, hooks: Mapping[str, Any]) -> None:
    """Onward's own metrics all have a prefix, so only a hook can log a name without one."""
    if "/" not in name and all(map(is_self_contained, hooks.values())) and not isinstance(task, Hook):
        meant = name.removeprefix("val_").removeprefix("val.")
        raise InputError(
            f"eval.metric={name} is never logged: evaluation's names begin with val/. Try val/{meant}."
        )


def names_tokenizer(config: Mapping[str, Any]) -> bool:
    """Whether `data.tokenizer` is other than its default, the model's."""
    data, model = (node if isinstance(node := config.get(key), Mapping) else {} for key in ("data", "model"))
    return data.get("tokenizer") not in (None, model.get("name"))


def training_origin(run: Run | None, settings: Settings, config: Mapping[str, Any]) -> Origin:
    """The run's own, or else that of `init.path` or `model.name`. A `data_seed` that is set has the last word."""
    origin = _inherited_origin(run, settings, config)
    return origin if settings.data_seed is None else origin._replace(seed=settings.data_seed)


def _inherited_origin(run: Run | None, settings: Settings, config: Mapping[str, Any]) -> Origin:
    checkpoints = run.checkpoints.all() if run else []
    for checkpoint in reversed(checkpoints):
        try:
            info = huggingface.model_info(checkpoint)
            return Origin(data_seed_of(checkpoint) or 0, tokenizer_of(checkpoint), None, info)
        except DamagedError:  # the attempt names it when it passes it over
            continue
    origin = Origin(0)
    if settings.init.path is not None and not checkpoints:
        with init_weights.open_source(settings.init.path, settings.init.checkpoint) as source:
            tokenizer = None if names_tokenizer(config) else source.tokenizer
            origin = Origin(source.data_seed or 0, tokenizer, source=source._replace(weights={}))
    elif not checkpoints and (base := _base_run(config)):
        origin = Origin(data_seed_of(base.checkpoint) or 0)
    return origin


def _base_run(config: Mapping[str, Any]) -> result.Result | None:
    """The result that `model.name` stands for, if the model takes one."""
    name = (config.get("model") or {}).get("name")
    if not (
        name and files.holds_result(name) and "saved_base" in targets.parameters(target_of(config, "model"))
    ):
        return None
    try:
        return result.finished(name)
    except InputError as error:
        raise InputError(f"model.name={name} cannot be loaded: {str(error).rstrip('.')}.") from None


def _check_split(data: Data, seed: int, run: Run, source: init_weights.Source) -> None:
    """The starting weights must not have trained on what this run holds out. Every rank must call."""
    if source.data_seed in (None, seed) or (data.val is None and data.test is None):
        return
    seeds_differ = f"data_seed is {seed}, and that of init.path was {source.data_seed}"
    leak = "this run is scored on samples that its starting weights trained on"
    parent = source.found.checkpoint if source.found else None
    if parent and layout.CONFIG in parent.files and parent.config().get("data") == run.config()["data"]:
        with CheckpointReader(parent) as reader:
            if changes_in(data, "val", reader) or changes_in(data, "test", reader):
                raise InputError(
                    f"{seeds_differ}, which splits the same data otherwise, so {leak}. "
                    "Leave out data_seed to keep that split."
                )
    log.warning(f"{seeds_differ}. If they split the same data at random, {leak}.", extra={"kept": True})


def build_trainer(config: Mapping[str, Any], run: Run) -> Trainer:
    settings = fields.fill(Settings, settings_in(config))
    if threads := strategy.make(settings.strategy).threads:  # building may round differently too
        torch.set_num_threads(threads)
    origin = training_origin(run, settings, config)
    data = build_data(config, origin)
    if origin.source is not None:
        if rebuild := vars(data).pop("rebuild", None):  # or the trainer would open `init.path` for it
            data = rebuild(origin.source.tokenizer) or data
        _check_split(data, origin.seed, run, origin.source)
    return trainer_for(data, {**config, "data_seed": origin.seed}, origin.model_info)


def trainer_for(data: Data, config: Mapping[str, Any], model_info: Mapping[str, Any]) -> Trainer:
    given = settings_in(config)
    settings = fields.fill(Settings, given)
    model = getattr(data, "source", None)  # one that has its own loaders is built already
    if not isinstance(model, torch.nn.Module):
        info = {"new_token_ids": None, **model_info, **data.info}
        model = build_model(config, settings.seed, info, meta=settings.memory.meta_init)
    task = build_task(config, settings.seed)
    hooks = build_hooks(config, settings.seed)
    check_metric(settings.eval.metric, task, hooks)
    return Trainer(model, data, task, hooks, **given)
