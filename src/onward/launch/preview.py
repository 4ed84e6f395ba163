"""The rates that follow a change of settings, from a checkpoint alone: no model or data is built."""

from contextlib import closing
from dataclasses import replace

import torch
from torch import nn

from onward.checkpoint import layout
from onward.checkpoint.reader import CheckpointReader
from onward.config import choices
from onward.config.schema import Settings
from onward.errors import InputError
from onward.metrics.progress import Progress, State
from onward.optim import optimizers
from onward.optim.components import Component
from onward.optim.schedule import takes_clock
from onward.run.checkpoints import Checkpoint


def stand_ins(checkpoint: Checkpoint, settings: Settings) -> list[Component] | None:
    """The checkpoint's components under `settings`, each over one number. None if the rates depend on the model."""
    with closing(CheckpointReader(checkpoint)) as reader:
        saved = reader.state("progress")
        is_stream = reader.state("loader") is not None
        parts = layout.paths("components")["parts"]
        states = {
            name: {key: reader.read(f"{parts}/{name}/{key}") for key in ("rate", "lr_used")}
            for name in dict.fromkeys(["default", *settings.components])
            if reader.holds(f"{parts}/{name}")
        }
    progress = Progress(
        State(), settings.duration, settings.batch_size, None if is_stream else saved["length"]
    )
    progress.load_state_dict(saved)
    if not all(_is_foreseeable(name, settings) for name in states):
        return None
    components = {
        name: replace(own, optimizer=None, weight_decay=None) for name, own in settings.components.items()
    }
    plain = replace(settings, optimizer={"_target_": torch.optim.Adam}, components=components)
    model = nn.ParameterDict({"number": torch.zeros(1)})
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


def _is_foreseeable(name: str, settings: Settings) -> bool:
    _, optimizer, scheduler = choices.of_component(name, settings)
    is_torchs = getattr(scheduler.target, "__module__", "").startswith("torch.")
    return (takes_clock(scheduler.target) or is_torchs) and not optimizers.takes_model(optimizer)
