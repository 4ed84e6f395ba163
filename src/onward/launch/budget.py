"""A sweep's length in updates: whether its rungs fit, and what it will cost."""

import logging
import math
import textwrap
from collections.abc import Sequence
from itertools import pairwise

from hydra.core.override_parser.types import Override

from onward.config import trees
from onward.config.schema import NO_VALIDATION
from onward.config.spans import Span
from onward.errors import InputError
from onward.launch.launching import Job
from onward.search import rungs

log = logging.getLogger(__name__)


def _updates(job: Job, span: Span) -> int | None:
    """None where that shows only in training."""
    from onward.metrics.progress import Progress, State

    settings = job.settings
    length = job.data.length if job.data else None
    if length and settings.drop_last:
        length -= length % settings.batch_size
    return Progress(State(), settings.duration, settings.batch_size, length).exact_updates(span)


def check_rungs(jobs: Sequence[Job]) -> None:
    if not jobs or not jobs[0].settings.search.rungs:
        return
    if len({(job.settings.eval.metric, job.settings.eval.mode) for job in jobs}) > 1:
        raise InputError(
            "search.rungs ranks all runs by one score. Give eval.metric and eval.mode one value."
        )
    for job in jobs:
        if job.data and not job.data.validated:
            raise InputError(NO_VALIDATION)
        duration = job.settings.duration
        for rung in job.settings.search.rungs:
            if not _is_before(job, rung, duration):
                raise InputError(
                    f"search.rungs has {rung}, which is not before the end at duration={duration}. "
                    "Put each rung earlier, as in search.rungs=[11%,33%]."
                )
        for first, second in pairwise(job.settings.search.rungs):
            if not _is_before(job, first, second):
                raise InputError(
                    f"search.rungs has {second} after {first}, but not at a later update. "
                    "List them from early to late, and further apart."
                )
    settings = jobs[0].settings
    if any(rung.of(settings.duration).unit == "seconds" for rung in settings.search.rungs):
        log.warning(rungs.BY_THE_CLOCK)


def _is_before(job: Job, first: Span, second: Span) -> bool:
    """True also where it cannot be told. A run that finishes before a rung is ranked by its last score."""
    early = _updates(job, first)
    late = _updates(job, second)
    if early is not None and late is not None:
        return early < late
    first = first.of(job.settings.duration)
    second = second.of(job.settings.duration)
    return first.unit != second.unit or first.amount < second.amount


def show(
    jobs: Sequence[Job],
    names: Sequence[str],
    points: Sequence[list[Override]],
    keys: list[str],
    settings: int,
) -> None:
    """A dry run's list of runs, each with its values of the swept `keys`, and their cost."""
    lines = []
    for job, name, point in zip(jobs, names, points, strict=True):
        words = [str(each.input_line) for each in point if each.key_or_group in keys]
        length = _updates(job, job.settings.duration)
        lines.append(
            "  ".join(
                [name, *words, f"({job.settings.duration if length is None else f'{length:,} updates'})"]
            )
        )
    text = trees.redact("\n".join([*lines, describe_cost(jobs, settings)]), jobs[0].composed.config)
    has_script = any(job.settings.launcher.kind == "slurm" for job in jobs)
    log.info(
        textwrap.indent(text, "# ") if has_script else text
    )  # so that the output is still a batch script


def describe_cost(jobs: Sequence[Job], settings: int) -> str:
    """With rungs, for runs of the mean length, and as many survivors as there can be."""
    search = jobs[0].settings.search
    count = f"{len(jobs):,} run{'s' * (len(jobs) != 1)}"
    marks = [[_updates(job, span) for span in (*search.rungs, job.settings.duration)] for job in jobs]
    if any(None in each for each in marks):
        return f"{count}. How many updates that is depends on the data or the clock."
    means = [sum(each or 0 for each in column) / len(jobs) for column in zip(*marks, strict=True)]
    whole = round(means[-1] * len(jobs))
    if not search.rungs:
        return f"{count}, {whole:,} updates in all."
    repeats = len(jobs) / settings
    stages = []
    total = 0.0
    for start, end in pairwise([0.0, *means]):
        stages.append(f"{settings * repeats:,.0f} to update {end:,.0f}")
        total += settings * repeats * (end - start)
        settings = math.ceil(settings / search.reduction)
    return (
        f"{count}: {', '.join(stages)}. That is {total:,.0f} updates, or {total / means[-1]:.1f} full runs, "
        f"where no pruning would take {whole:,}."
    )
