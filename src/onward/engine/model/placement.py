"""Chooses the strategy."""

from torch import nn

from onward.engine.core.device import Device
from onward.engine.core.mesh import Mesh
from onward.engine.model.ddp import DDP
from onward.engine.model.fsdp import FSDP
from onward.engine.model.strategies import Strategy, Task
from onward.errors import InputError
from onward.settings.schema import Settings


def place(model: nn.Module, task: Task, settings: Settings, device: Device, mesh: Mesh) -> Strategy:
    if mesh.ranks.size > 1 and device.kind == "mps":
        raise InputError("MPS cannot be shared between ranks. Use launcher.ranks=1, or device=cpu.")
    kind = FSDP if mesh.sharded else DDP if mesh.replicas > 1 else Strategy
    return kind(model, task, settings, device, mesh)
