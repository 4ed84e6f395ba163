"""Which parameters are exempt from weight decay."""

from fnmatch import fnmatchcase

from torch import nn

from onward.backend.tensors import plain_key
from onward.config import fields
from onward.errors import InputError, suggest


def not_decayed(model: nn.Module, patterns: object, key: str) -> set[int]:
    """The ids of those that `patterns` match. By default: biases, norms, and what the model itself lists."""
    if patterns is None:
        return {id(each) for each in model.parameters() if each.ndim < 2} | _listed(model)
    found: set[int] = set()
    for pattern in fields.check(key, patterns, list[str]):
        if not (matched := _matching(model, pattern)):
            names = [plain_key(name) for name, _ in model.named_parameters()]
            raise InputError(f"{key}: {pattern} matches no parameter. {suggest(pattern, names)}")
        found |= matched
    return found


def _matching(module: nn.Module, pattern: str) -> set[int]:
    named = module.named_parameters(remove_duplicate=False)
    return {id(each) for name, each in named if fnmatchcase(plain_key(name), pattern)}


def _listed(module: nn.Module) -> set[int]:
    """By timm's convention, `no_weight_decay()`. A backbone keeps its list inside a model that has none."""
    if callable(listing := getattr(module, "no_weight_decay", None)):
        return {each for pattern in listing() for each in _matching(module, pattern)}
    return {each for child in module.children() for each in _listed(child)}
