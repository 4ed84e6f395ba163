"""What the settings say of each component: its parameters and its window."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from onward.backend.tensors import plain_key
from onward.config.schema import Settings
from onward.config.spans import Span
from onward.errors import InputError, suggest
from onward.metrics.progress import Progress


def partition(model: nn.Module, settings: Settings) -> dict[str, dict[str, nn.Parameter]]:
    """Each component's parameters. A tied parameter goes by its first name, and is matched by any."""
    aliases = {plain_key(name): each for name, each in model.named_parameters(remove_duplicate=False)}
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


def check_windows(windows: Mapping[str, tuple[Span | None, Span | None]], progress: Progress) -> None:
    """Refuse an empty window or a gap, where the limits can be compared before training."""
    limits = {span: span.of(progress.duration) for window in windows.values() for span in window if span}
    counted = {span: progress.exact_updates(span) for span in [*limits, progress.duration]}
    units = {limit.unit for limit in limits.values()}
    measures: dict[Span | None, float]
    if all(counted[span] is not None for span in limits):
        measures = {span: count for span, count in counted.items() if count is not None}
    elif len(units) == 1:
        limits[progress.duration] = progress.duration
        measures = {span: limit.amount for span, limit in limits.items() if limit.unit in units}
    else:
        return
    covered = 0.0
    end = measures.get(progress.duration, math.inf)
    ordered = sorted(
        (measures.get(start, 0), measures.get(stop, math.inf), name)
        for name, (start, stop) in windows.items()
    )
    for start, stop, name in ordered:
        if 0 < start >= stop:
            raise InputError(f"components.{name} stops before it starts. Put stop_after after start_after.")
        if start > covered < end:
            raise InputError(
                f"Nothing is trainable in a gap before components.{name}.start_after={windows[name][0]}. "
                "Start it earlier, or stop another component later."
            )
        covered = max(covered, stop)
    if not covered:
        raise InputError("Every component stops before the first update. Raise a stop_after.")
