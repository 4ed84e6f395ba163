"""What a launch says of its plan: the runs, their cost, the batch scripts of a dry run, and changes of rate."""

import logging
import math
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from onward.config import options, secrets, trees
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.launch import launcher
from onward.launch.plan import Plan
from onward.run import changes, placement
from onward.run.checkpoints import Checkpoint
from onward.search.sweep import Sweep

if TYPE_CHECKING:
    from onward.optim.components import Component

log = logging.getLogger(__name__)


def announce(planned: Plan) -> None:
    """As a real launch begins."""
    layout = planned.wanted.sweep
    lines = _notes(planned)
    if layout and layout.spec and layout.spec.is_search and planned.to("create"):
        lines.append(cost(planned))
    for line in lines if placement.own().rank == 0 else ():
        log.info(line)


def dry_run(planned: Plan) -> None:
    """If there is a batch script, all else on the standard output is a comment in it."""
    launched = planned.launched
    scripts = launcher.scripts([run.settings for run in launched])
    for index, script in scripts.items():
        print(secrets.redact(script, launched[index].composed.config))
    lines = _notes(planned)
    if layout := planned.wanted.sweep:
        resumed = [(run.name, run.record) for run in planned.to("resume", "amend") if run.record]
        if resumed:
            starts = (f"{name} (from update {record.checkpoint_step or 0:,})" for name, record in resumed)
            lines.append(f"To resume: {abridge(starts)}.")
        for run in planned.to("create"):
            updates = run.updates(run.settings.duration)
            length = run.settings.duration if updates is None else f"{updates:,} updates"
            lines.append("  ".join([run.name, *layout.labels.get(run.name, []), f"({length})"]))
        if planned.to("create"):
            lines.append(cost(planned))
    elif launched:
        with redirect_stdout(sys.stderr):
            changes.show(launched[0].changes)
            rates(planned)
    if lines:
        text = secrets.redact("\n".join(lines), planned.runs[0].composed.config)
        log.info(textwrap.indent(text, "# ") if scripts else text)


def _notes(planned: Plan) -> list[str]:
    wanted = planned.wanted
    lines = [run.note for run in planned.runs if run.note]
    count = len(planned.to("create"))
    grows = wanted.resuming and wanted.sweep and wanted.sweep.axes
    if grows and wanted.folder and not (count and planned.is_dry):
        lines.append(f"Adding {count} run{'s' * (count != 1)} to {Sweep(wanted.folder)}.")
    if wanted.if_idle and not planned.launched:
        lines.append(wanted.if_idle)
    return lines


def _legs(planned: Plan) -> list[tuple[float, float, float]] | None:
    """How many new runs go from which update to which. None if that shows only in training.

    With rungs, it is for runs of the mean length, and as many survivors as there can be.
    """
    runs = planned.to("create")
    search = runs[0].settings.search
    trials = planned.wanted.sweep.trials if planned.wanted.sweep else {}
    rungs = search.rungs if trials else []
    marks = [[run.updates(span) for span in (*rungs, run.settings.duration)] for run in runs]
    if any(None in each for each in marks):
        return None
    means = [sum(each or 0 for each in column) / len(runs) for column in zip(*marks, strict=True)]
    settings = len({trials[run.name].setting for run in runs}) if rungs else len(runs)
    repeats = len(runs) / settings
    legs = []
    for start, end in pairwise([0.0, *means]):
        legs.append((settings * repeats, start, end))
        settings = math.ceil(settings / search.reduction)
    return legs


def total_updates(planned: Plan) -> int | None:
    legs = _legs(planned)
    return None if legs is None else round(sum(runs * (end - start) for runs, start, end in legs))


def cost(planned: Plan) -> str:
    """Of the new runs."""
    runs = len(planned.to("create"))
    count = f"{runs:,} run{'s' * (runs != 1)}"
    legs = _legs(planned)
    total = total_updates(planned)
    if legs is None or total is None:
        return f"{count}. How many updates that is depends on the data or the clock."
    if len(legs) == 1:
        return f"{count}, {total:,} updates in all."
    length = legs[-1][2]
    return (
        f"{count}: {', '.join(f'{left:,.0f} to update {end:,.0f}' for left, _, end in legs)}. "
        f"That is {total:,} updates, or {total / length:.1f} full runs, "
        f"where no pruning would take {round(length * runs):,}."
    )


def rates(planned: Plan) -> None:
    """What one resumed run will say of its rates as it starts, if it starts elsewhere or not at all."""
    run = planned.runs[0]
    if planned.is_sweep or not planned.wanted.resuming or run.source is None:
        return
    checkpoint = planned.wanted.fork[1] if planned.wanted.fork else None
    if checkpoint is None and trees.keys_affecting_training(
        run.changes
    ):  # finding the latest reads all of it
        checkpoint = run.source.checkpoints.latest()
    if checkpoint is None:
        return
    from onward.train import summary

    changed = trees.diff(checkpoint.config(), run.composed.config)
    if not summary.may_move_rates(changed):
        return
    sections = set(map(trees.section, changed))
    other_epochs = sections & {"data", "drop_last"} or (run.settings.drop_last and "batch_size" in sections)
    components = None if other_epochs else stand_ins(checkpoint, run.settings)
    if components is None:
        log.info("The rate may jump. That depends on the model or the data, so the job's log will show it.")
    else:
        summary.describe_rates(components, changed, checkpoint.step)


def stand_ins(checkpoint: Checkpoint, settings: Settings) -> "list[Component] | None":
    """The checkpoint's components under `settings`, each over one number. None if the rates depend on the model.

    The real ones need the model, which at 124M parameters takes a login node 1.6 s and 620 MB to build.
    """
    import torch

    from onward.checkpoint.reader import CheckpointReader
    from onward.metrics.progress import Progress, State
    from onward.optim import optimizers
    from onward.optim.components import Component
    from onward.optim.schedule import takes_clock

    with CheckpointReader(checkpoint) as reader:
        saved = reader.state("progress")
        is_stream = reader.state("loader") is not None
        rates = reader.rates()
    states = {name: rates[name] for name in ["default", *settings.components] if name in rates}
    progress = Progress(
        State(), settings.duration, settings.batch_size, None if is_stream else saved["length"]
    )
    progress.load_state_dict(saved)
    for name in states:
        _, optimizer, scheduler = options.of_component(name, settings)
        is_torchs = getattr(scheduler.target, "__module__", "").startswith("torch.")
        if optimizers.takes_model(optimizer) or not (takes_clock(scheduler.target) or is_torchs):
            return None
    components = {
        name: replace(own, optimizer=None, weight_decay=None) for name, own in settings.components.items()
    }
    plain = replace(settings, optimizer={"_target_": torch.optim.Adam}, components=components)
    model = torch.nn.ParameterDict({"number": torch.zeros(1)})
    found = []
    for name, state in states.items():
        try:
            component = Component(name, dict(model), model, plain, progress)
        except InputError:  # it may have a value for each of the real groups. If it is wrong, the job says so
            return None
        component.lr_used = state["lr_used"]
        component.seek(state)
        found.append(component)
    return found
