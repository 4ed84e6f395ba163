"""Divides a model's parameters among the components."""

from fnmatch import fnmatchcase

from torch import nn

from onward.backend.tensors import plain_key
from onward.config.schema import Settings
from onward.errors import InputError, suggest
from onward.model import structure


def partition(model: nn.Module, settings: Settings) -> dict[str, dict[str, nn.Parameter]]:
    """Each component's parameters. A tied parameter goes by its first name, and is matched by any."""
    aliases = structure.aliases(model)
    owners: dict[int, str] = {}
    for owner, component in settings.components.items():
        for pattern in component.match:
            matched = [name for name in aliases if fnmatchcase(name, pattern)]
            if not matched:
                nearly = any(fnmatchcase(name, f"{pattern}.*") for name in aliases)
                cure = f"Did you mean {pattern}.*?" if nearly else suggest(pattern, aliases)
                raise InputError(f"components.{owner}.match: {pattern} matches no parameter. {cure}")
            for name in matched:
                if (other := owners.setdefault(id(aliases[name]), owner)) != owner:
                    raise InputError(
                        f"{name} is matched by the components {other} and {owner}. Narrow one match."
                    )
    parts: dict[str, dict[str, nn.Parameter]] = {}
    for name, each in model.named_parameters():
        parts.setdefault(owners.get(id(each), "default"), {})[plain_key(name)] = each
    return parts
