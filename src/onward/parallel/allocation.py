"""Checks that an attempt has the GPUs that were asked for, and keeps the precision that `auto` once chose."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from onward.backend.device import Device
from onward.config.schema import Settings
from onward.errors import InputError, RunError
from onward.parallel.ranks import Ranks
from onward.run import placement
from onward.run.record import Attempt

log = logging.getLogger(__name__)


class NodeError(RunError):
    """This node cannot train the run, though another may."""


class RankDevice(NamedTuple):
    """What one rank has to train on."""

    host: str
    gpu: str | None  # its UUID
    precision: str


def claim_device(settings: Settings, ranks: Ranks, earlier: Sequence[Attempt]) -> Device:
    """This rank's device. `earlier` are the attempts that the run's checkpoint comes from."""
    _require_cuda_if_asked(settings)
    device = Device(settings, ranks.local)
    if settings.precision == "auto":
        device.precision = kept_precision(device.kind, device.precision, earlier)
    gpu = str(torch.cuda.get_device_properties(device.torch).uuid) if device.kind == "cuda" else None
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    devices = ranks.gather(RankDevice(host, gpu, device.precision))
    device.precision = agree(devices, nccl=ranks.size > 1 and "nccl" in dist.get_backend_config())
    return device


def _require_cuda_if_asked(settings: Settings) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if settings.device not in ("auto", "cuda") or visible in ("", "-1") or torch.cuda.is_available():
        return
    launcher = settings.launcher
    counts = [os.environ.get("SLURM_GPUS_ON_NODE"), None if launcher.is_default else launcher.gpus]
    asked = any(count.rpartition(":")[2].strip("0") for count in counts if count)
    if asked and not torch.backends.cuda.is_built():
        raise InputError(
            f"The job has GPUs, but torch {torch.__version__} was built without CUDA. "
            "Install one that has it, or set device=cpu."
        )
    if asked:
        raise NodeError(
            f"The job has GPUs, but CUDA does not start on {placement.host()}. "
            "Its driver is broken, or too old for this torch. To train without them, set device=cpu."
        )
    if visible and settings.device == "auto" and torch.backends.cuda.is_built():
        log.warning(
            f"CUDA_VISIBLE_DEVICES={visible}, but CUDA does not start, so this trains on the CPU.",
            extra={"kept": True},
        )


def kept_precision(kind: str, best: str, earlier: Sequence[Attempt]) -> str:
    """What `precision=auto` means on a device of this `kind`, on which a new run would get `best`."""
    last = next((attempt for attempt in reversed(earlier) if attempt.precision), None)
    if last is None or last.precision == best:
        return best
    if kind == "cuda" and last.device.startswith("cuda"):
        if last.precision == "fp16":
            return "fp16"
        if last.precision == "bf16":
            raise NodeError(
                f"The run has trained in bf16, which the GPUs of {placement.host()} lack. "
                "Resume on newer ones, or with precision=fp16."
            )
    log.warning(
        f"The run has trained in {last.precision} on {last.device}. Here precision=auto is {best}.",
        extra={"kept": True},
    )
    return best


def agree(devices: Sequence[RankDevice], *, nccl: bool) -> str:
    """The precision that every rank can use."""
    first_on: dict[tuple[str, str | None], int] = {}
    for rank, each in enumerate(devices):
        if (each.gpu is None) != (devices[0].gpu is None):
            raise InputError(
                f"Only one of rank 0 on {devices[0].host} and rank {rank} on {each.host} has a GPU. "
                "Give every rank one, or set device=cpu."
            )
        first = first_on.setdefault((each.host, each.gpu), rank)
        if nccl and each.gpu is not None and first != rank:
            raise InputError(
                f"Ranks {first} and {rank} would share a GPU on {each.host}, which NCCL does not allow. "
                "Start one rank for each GPU, or set device=cpu."
            )
    return "fp16" if any(each.precision == "fp16" for each in devices) else devices[0].precision
