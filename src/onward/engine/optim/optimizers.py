"""Builds a component's optimizers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.errors import InputError
from onward.settings import options
from onward.settings.choices import Choice

Named = Mapping[str, nn.Parameter]


def check(choice: Choice) -> None:
    """Refuse arguments that do not fit."""
    target = choice.target
    given = [name for name in choice.given if name != "rest" or target is not torch.optim.Muon]
    options.check_arguments(target, given, choice.key, supplied=[*list(options.parameters(target))[:1], "lr"])


def build(choice: Choice, named: Named, model: nn.Module, lr: float) -> list[Optimizer]:
    if choice.target is not torch.optim.Muon:
        return [_build_one(choice, list(named.values()), lr)]
    hidden = _hidden_matrices(model)
    matrices = [each for each in named.values() if id(each) in hidden]
    others = [each for each in named.values() if id(each) not in hidden]
    built = [_build_one(choice, matrices, lr, "rest")] if matrices else []
    return [*built, _build_one(choice.rest(), others, lr)] if others else built


def _hidden_matrices(model: nn.Module) -> set[int]:
    """The 2-D parameters, but for embeddings and the last one, which is taken to be the output layer."""
    matrices = [id(each) for _, each in model.named_parameters(remove_duplicate=False) if each.ndim == 2]
    embeddings = {
        id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    }
    return set(matrices) - embeddings - set(matrices[-1:])


def _build_one(choice: Choice, chosen: list[nn.Parameter], lr: float, *without: str) -> Optimizer:
    check(choice)
    target = choice.target
    key = choice.key
    arguments = choice.arguments(*without)
    groups: list[dict[str, Any]] = [{"params": chosen}]
    if "weight_decay" in arguments or "weight_decay" in options.parameters(target):
        # Biases and the gains of norms are not decayed.
        groups = [
            {"params": [each for each in chosen if each.ndim >= 2]},
            {"params": [each for each in chosen if each.ndim < 2], "weight_decay": 0.0},
        ]
    fusable = target in (torch.optim.Adam, torch.optim.AdamW) and not any(
        each.is_complex() for each in chosen
    )
    if fusable and not {"fused", "foreach", "differentiable"} & set(arguments):
        arguments["fused"] = True
    try:
        optimizer = target([group for group in groups if group["params"]], **{**arguments, "lr": lr})
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} refuses its settings: {error}. Correct the values under {key}.") from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"{key}._target_ made a {type(optimizer).__name__}. Name a torch optimizer.")
    return optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    closure = options.parameters(type(optimizer).step).get("closure")
    return closure is not None and closure.default is closure.empty
