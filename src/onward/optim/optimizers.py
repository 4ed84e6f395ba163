"""Builds a component's optimizers: torch's, a library's, a wrapper of one, or what a factory makes of the model."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.backend import compat
from onward.config import fields, targets
from onward.config.options import Choice
from onward.errors import InputError, abridge, suggest
from onward.model import structure
from onward.parallel.mesh import is_shard, local

log = logging.getLogger(__name__)

Named = Mapping[str, nn.Parameter]

_STOCK = [
    each for each in vars(torch.optim).values() if isinstance(each, type) and issubclass(each, Optimizer)
]
_FUSABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _first_parameter(choice: Choice) -> str:
    return next(iter(targets.parameters(choice.target)), "")


def _names_parameters(name: str) -> bool:
    """As `model_params` and `optimizer_groups` do, but not timm's `model_or_params`."""
    return name.endswith(("params", "parameters", "groups", "weights")) and "_or_" not in name


def takes_model(choice: Choice) -> bool:
    name = _first_parameter(choice)
    if _names_parameters(name):
        return False
    annotation = targets.parameters(choice.target)[name].annotation if name else None
    is_module = isinstance(annotation, type) and issubclass(annotation, nn.Module)
    return is_module or name.partition("_")[0] in ("model", "module", "net", "network")


def _wrapped(choice: Choice) -> Choice | None:
    """For a wrapper whose first argument is an optimizer, the choice of that one."""
    name = _first_parameter(choice)
    if name not in choice.given and ("optimizer" not in name or _names_parameters(name)):
        return None
    if name not in choice.given:
        raise InputError(
            f"{choice.key} wraps another optimizer. Name that one in {choice.key}.{name}, as in sgd."
        )
    return choice.inner(name)


def _own_settings(choice: Choice) -> list[str]:
    """The keys that Onward reads itself, and does not pass on."""
    names = ["no_decay", *(["rest"] if compat.is_muon(choice.target) else [])]
    return [name for name in names if name not in targets.parameters(choice.target)]


def check(choice: Choice) -> None:
    """Refuse arguments that do not fit."""
    if inner := _wrapped(choice):
        check(inner)
    given = [name for name in choice.given if name not in _own_settings(choice)]
    if inner:
        given = [name for name in given if name != "weight_decay"]
    targets.check_arguments(choice.target, given, choice.key, supplied=[_first_parameter(choice), "lr"])
    if takes_model(choice) and "no_decay" in choice.given.keys() - given:
        raise InputError(
            f"{choice.key} takes the model and makes its own groups, so {choice.key}.no_decay cannot act. Remove it."
        )


def build(choice: Choice, named: Named, model: nn.Module, lr: float) -> list[Optimizer]:
    built = _build(choice, named, model, lr)
    for each in filter(None, map(with_modes, built)):
        each.train()  # while it has no state, so that no weight moves
    return built


def _build(choice: Choice, named: Named, model: nn.Module, lr: float) -> list[Optimizer]:
    check(choice)
    if inner := _wrapped(choice):
        arguments = choice.arguments(_first_parameter(choice), "weight_decay", "no_decay")
        return [_call(choice, each, arguments) for each in _build(inner, named, model, lr)]
    if takes_model(choice):
        optimizer = _call(choice, model, {**choice.arguments(), "lr": lr})
        _keep_only(optimizer, named, model, choice.key)
        return [optimizer]
    if not compat.is_muon(choice.target):
        return [_build_one(choice, list(named.values()), model, lr)]
    hidden = _hidden_matrices(model)
    matrices = [each for each in named.values() if id(each) in hidden]
    others = [each for each in named.values() if id(each) not in hidden]
    built = [_build_one(choice, matrices, model, lr)] if matrices else []
    if others:
        check(rest := choice.inner("rest"))
        built.append(_build_one(rest, others, model, lr))
    return built


def _hidden_matrices(model: nn.Module) -> set[int]:
    """The real, dense 2-D parameters, but for embeddings and the last one, which is taken to be the output layer."""
    matrices = [id(each) for each in structure.aliases(model).values() if each.ndim == 2]
    embeddings = {
        id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    }
    unfit = {id(each) for each in model.parameters() if each.is_complex() or each.layout is not torch.strided}
    return set(matrices) - embeddings - unfit - set(matrices[-1:])


def _build_one(choice: Choice, chosen: list[nn.Parameter], model: nn.Module, lr: float) -> Optimizer:
    own = _own_settings(choice)
    arguments = choice.arguments(*own)
    patterns = choice.given.get("no_decay") if "no_decay" in own else None
    exempt = _not_decayed(model, patterns, f"{choice.key}.no_decay")
    parts: list[dict[str, Any]] = [{"params": chosen}]
    if "weight_decay" in arguments or "weight_decay" in targets.inherited_parameters(choice.target):
        parts = [
            {"params": [each for each in chosen if id(each) not in exempt]},
            {"params": [each for each in chosen if id(each) in exempt], "weight_decay": 0.0},
        ]
    unspecified = not {"fused", "foreach", "differentiable"} & set(arguments)
    if choice.target in (torch.optim.Adam, torch.optim.AdamW) and unspecified and can_fuse(chosen):
        arguments["fused"] = True
    return _call(choice, [part for part in parts if part["params"]], {**arguments, "lr": lr})


def _not_decayed(model: nn.Module, patterns: object, key: str) -> set[int]:
    """The ids of those that `patterns` match. By default: biases, norms, and what the model itself lists."""
    if patterns is None:
        return {id(each) for each in model.parameters() if each.ndim < 2} | _listed(model)
    found: set[int] = set()
    for pattern in fields.check(key, patterns, list[str]):
        if not (matched := _matching(model, pattern)):
            names = structure.aliases(model)
            raise InputError(f"{key}: {pattern} matches no parameter. {suggest(pattern, names)}")
        found |= matched
    return found


def _matching(module: nn.Module, pattern: str) -> set[int]:
    return {id(each) for name, each in structure.aliases(module).items() if fnmatchcase(name, pattern)}


def _listed(module: nn.Module) -> set[int]:
    """By timm's convention, `no_weight_decay()`. A backbone keeps its list inside a model that has none."""
    if callable(listing := getattr(module, "no_weight_decay", None)):
        return {each for pattern in listing() for each in _matching(module, pattern)}
    return {each for child in module.children() for each in _listed(child)}


def _is_dense(parameter: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory once each, in any order of dimensions."""
    tensor = local(parameter)
    if tensor.layout is not torch.strided:
        return False
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def can_fuse(parameters: Sequence[nn.Parameter]) -> bool:
    """torch's fused optimizers walk each tensor's memory from end to end, and do not check that they may."""
    # An integer parameter never has a gradient, but torch would refuse it.
    plain = all(
        each.dtype in _FUSABLE and (is_shard(each) or type(each.detach()) is torch.Tensor) and _is_dense(each)
        for each in parameters
    )
    return plain and not _overlap(each for each in parameters if each.numel() and not is_shard(each))


def _overlap(tensors: Iterable[torch.Tensor]) -> bool:
    stretches = sorted((each.data_ptr(), each.nbytes) for each in tensors if not each.is_meta)
    return any(start + size > following for (start, size), (following, _) in pairwise(stretches))


def _call(choice: Choice, first: object, arguments: Mapping[str, Any]) -> Optimizer:
    key = choice.key
    try:
        optimizer: Optimizer = choice.target(first, **arguments)
    except RuntimeError as error:
        if "only supported by strided tensors" in str(error):
            raise InputError(
                f"{key} cannot train a sparse parameter. Give its component optimizer=sgd."
            ) from None
        raise
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        cure = "Let it take lr" if "argument 'lr'" in str(error) else f"Correct the values under {key}"
        raise InputError(f"{key} refuses its settings: {error}. {cure}.") from None
    if not _is_optimizer(optimizer):
        raise InputError(f"{key}._target_ made a {type(optimizer).__name__}. Name a torch optimizer.")
    fused = [each for group in optimizer.param_groups if group.get("fused") for each in group["params"]]
    if not all(map(_is_dense, fused)):
        raise InputError(
            f"{key} is fused, and would scramble a parameter that is a slice of another tensor. "
            "Leave out fused, or make the parameter contiguous()."
        )
    for name, each in list(targets.parameters(type(optimizer).step).items())[1:]:
        if each.default is each.empty and name != "closure" and not targets.is_variadic(each):
            raise InputError(
                f"The step of {type(optimizer).__name__} needs {name}, which Onward cannot supply. "
                "Subclass it with a step(closure): the closure returns the loss."
            )
    return optimizer


def _keep_only(optimizer: Optimizer, named: Named, model: nn.Module, key: str) -> None:
    """A factory sees the whole model. Its groups are then cut down to this component's parameters."""
    held = {id(each) for each in parameters_of(optimizer)}
    if held - {id(each) for each in model.parameters()}:
        raise InputError(f"{key} optimizes tensors that are not the model's parameters. Register them in it.")
    own = {id(each) for each in named.values()}
    for group in optimizer.param_groups:
        kept = [id(each) in own for each in group["params"]]
        for entry in {"params", "param_names"} & group.keys():
            group[entry] = [item for item, keep in zip(group[entry], kept, strict=True) if keep]
    if idle := [name for name, each in named.items() if each.requires_grad and id(each) not in held]:
        log.warning(f"{key} leaves out {abridge(idle, 3)}, so they are not trained.", extra={"kept": True})


def _is_optimizer(thing: object) -> bool:
    """Some wrappers act as an optimizer without being a subclass."""
    needed = ("param_groups", "step", "state_dict", "load_state_dict")
    return not isinstance(thing, type) and all(hasattr(thing, name) for name in needed)


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def layers(optimizer: Optimizer) -> list[Any]:
    """The optimizer, then those that it wraps, from the outside in."""
    found = [optimizer]
    for layer in found:
        inner = {id(each): each for each in vars(layer).values() if _is_optimizer(each)}
        found.extend(each for each in inner.values() if each not in found)
    return found


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's, unchanged. Those draw no random numbers, and copy no weight or gradient.

    No optimizer can be asked that, so any other is taken to do all three.
    """
    return type(optimizer) in _STOCK


def with_modes(optimizer: Optimizer) -> Any:
    """The outermost layer that has `train()` and `eval()`, or None."""
    for layer in layers(optimizer):
        if callable(getattr(layer, "train", None)) and callable(getattr(layer, "eval", None)):
            return layer
    return None


def searches(optimizer: Optimizer) -> bool:
    """Whether it may compare losses along a direction, and so needs the true gradient of each."""
    if any(isinstance(layer, torch.optim.LBFGS) for layer in layers(optimizer)):
        return True
    closure = targets.parameters(type(optimizer).step).get("closure")
    return closure is not None and closure.default is closure.empty


def takes_closure(optimizer: Optimizer) -> bool:
    """Of torch's steps only L-BFGS's has a use for one. Of any other that cannot be told, so it gets one."""
    step = inspect.unwrap(type(optimizer).step)
    if searches(optimizer) or any(step is inspect.unwrap(kind.step) for kind in _STOCK):
        return searches(optimizer)
    takes = targets.parameters(step)
    return "closure" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())


def align_gradients(optimizer: Optimizer) -> None:
    """For a fused one. Autograd lays a gradient out like its parameter, but a hook may put any tensor in its place."""
    for group in optimizer.param_groups:
        for each in group["params"] if group.get("fused") else ():
            gradient = each.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != each.stride():
                each.grad = torch.empty_like(each).copy_(gradient)


def refuse_unfit(optimizer: Optimizer, title: str, names: Mapping[int, str], error: RuntimeError) -> None:
    """If a step has failed on a kind of parameter that some optimizers cannot train. `names` are by `id`."""
    held = [each for each in parameters_of(optimizer) if each.grad is not None]

    def refuse(phrase: str, is_unfit: Callable[[Any], bool], what: str, cure: str) -> None:
        unfit = [names[id(each)] for each in held if is_unfit(each)]
        if unfit and re.search(phrase, str(error).lower()):
            raise InputError(f"{title} cannot take {what} {abridge(unfit, 3)}. {cure}") from None

    own = "Make it a component with optimizer="
    refuse(
        "sparse",
        lambda each: each.grad.is_sparse and not each.is_sparse,
        "the sparse gradient of",
        "Build the layer with sparse=False, or make it a component whose optimizer is torch.optim.SparseAdam.",
    )
    refuse("sparse|memory format", lambda each: each.is_sparse, "the sparse parameter", f"{own}sgd.")
    refuse("complex", torch.is_complex, "the complex parameter", f"{own}adamw.")
    refuse(
        "view size is not compatible",
        lambda each: not each.is_sparse and not each.is_contiguous(),
        "the memory layout of",
        "Build it from a contiguous() tensor.",
    )
