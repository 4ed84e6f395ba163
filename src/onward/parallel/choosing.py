"""Chooses the strategy."""

from torch import nn

from onward.backend.device import Device
from onward.config.schema import Settings
from onward.errors import InputError
from onward.parallel.ddp import DDP
from onward.parallel.fsdp import FSDP
from onward.parallel.mesh import Mesh
from onward.parallel.strategies import Strategy, Task


def place(model: nn.Module, task: Task, settings: Settings, device: Device, mesh: Mesh) -> Strategy:
    if mesh.ranks.size > 1 and device.kind == "mps":
        raise InputError("MPS cannot be shared between ranks. Use launcher.ranks=1, or device=cpu.")
    kind = FSDP if mesh.sharded else DDP if mesh.replicas > 1 else Strategy
    return kind(model, task, settings, device, mesh)
