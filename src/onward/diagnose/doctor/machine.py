"""The checks of this machine: its libraries, its devices, the folder for runs and the tracking store."""

import platform
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from packaging.requirements import Requirement

from onward.backend import load_torch
from onward.config.schema import Settings
from onward.diagnose.doctor import Finding
from onward.errors import InputError, RunError
from onward.launch import devices
from onward.run import creation, files, locks
from onward.tracking import destinations
from onward.tracking.mlflow import uris
from onward.tracking.mlflow.destination import try_store
from onward.tracking.tracker import conceal

_SHOWN = ("onward", "torch", "hydra-core", "submitit", "mlflow")
_LITTLE_SPACE = 1 << 30
_TRY_LOCK = """
import os, sys
try:
    os.lockf(os.open(sys.argv[1], os.O_RDWR), os.F_TLOCK, 0)
except (BlockingIOError, PermissionError):
    print("held")
"""


def _version(name: str) -> str | None:
    for each in (name, f"{name}-skinny"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(each)
    return None


def versions() -> Iterator[Finding]:
    required = map(Requirement, (metadata.requires("onward") or []) if _version("onward") else [])
    unmet = [
        each
        for each in required
        if each.marker is None
        and (found := _version(each.name))
        and not each.specifier.contains(found, prereleases=True)
    ]
    listed = ", ".join(f"{name} {_version(name) or 'missing'}" for name in _SHOWN)
    text = f"Python {platform.python_version()}, {listed}."
    if unmet:
        wanted = " ".join(f"'{each}'" for each in unmet)
        yield Finding("FAILED", "versions", f"{text} Onward needs others: run `pip install {wanted}`.")
    else:
        yield Finding("ok", "versions", text)


def own_devices(settings: Settings) -> Iterator[Finding]:
    load_torch(optimizers=False)
    import torch

    from onward.backend.device import Device

    if devices.wants_gpus(settings.device) and devices.gpus() and not torch.cuda.is_available():
        raise RunError(
            f"This machine has GPUs, but torch {torch.__version__} cannot use them. "
            "Install a build of torch that fits the driver, or set device=cpu."
        )
    device = Device(settings)
    count = torch.cuda.device_count() if device.kind == "cuda" else 1
    for index in range(count):
        torch.ones(8, 8, device=torch.device(device.kind, index)).square().sum().item()
    many = f"{count} of " if count > 1 else ""
    yield Finding("ok", "devices", f"{many}{device.name}, in {device.precision}.")


def writable(root: Path, scratch: Path) -> Iterator[Finding]:
    with creation.writing(root):
        files.write_atomically(scratch / "written", "x" * 65536)
    free = shutil.disk_usage(scratch).free
    text = f"{root} can be written, and has {free / 1e9:,.1f} GB free."
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        cure = f"No file may be over {limit / 1e6:,.1f} MB: raise `ulimit -f` if a checkpoint could be."
        yield Finding("warning", "run.root", f"{text} {cure}")
    elif free < _LITTLE_SPACE:
        yield Finding("warning", "run.root", f"{text} Free some space, or set run.root to a larger disk.")
    else:
        yield Finding("ok", "run.root", text)


def lockable(scratch: Path) -> Iterator[Finding]:
    with locks.Lock(path := scratch / "locked"):
        answer = subprocess.run([sys.executable, "-ISc", _TRY_LOCK, path], capture_output=True, text=True)
    if answer.stdout.strip() != "held":
        raise RunError(
            "A lock in run.root does not keep a second process out, so a run could be resumed twice. "
            "Mount it with locks (NFS without `nolock`, Lustre with `flock`), or set another run.root."
        )
    yield Finding("ok", "locks", "A lock in run.root keeps a second process out.")


def sharing(scratch: Path) -> Iterator[Finding]:
    real = scratch.resolve()
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in real.parents if folder in kinds), "an unknown file system")
    text = f"run.root is on {kind}. With launcher=slurm, a job tries whether the nodes share it."
    yield Finding("ok", "shared", text)


def tracking(config: dict[str, Any]) -> Iterator[Finding]:
    destinations.check_config(config)
    with tempfile.TemporaryDirectory(prefix="onward-doctor-") as folder:
        run = creation.create_run(Path(folder, "run"), config)
        assert run is not None
        uri = uris.tracking_uri(run)
        is_kept_off = uris.is_kept_off_network_disk(run)
        if obstacle := uris.describe_obstacle(uri, config):
            raise InputError(obstacle)
    try_store(uri, config)
    shown = conceal(uri, config)
    if is_kept_off:
        cure = "`onward sync` fills it. For live curves, set mlflow.uri to a server."
        yield Finding("warning", "tracking", f"{shown} is SQLite on a network disk, so only {cure}")
    else:
        yield Finding(
            "ok", "tracking", f"{shown} {'can be written' if uris.sqlite_file(uri) else 'answers'}."
        )
