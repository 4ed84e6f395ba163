"""All that differs between the CPU and the accelerators."""

import os
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from onward.backend import compat, operators, seeds
from onward.backend.tensors import is_flat, map_tensors, with_precision
from onward.config.schema import Settings
from onward.errors import InputError
from onward.host_copies import remember
from onward.run import neighbours
from onward.run.record import Memory

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# NCCL's algorithms add in different orders, and it chooses by the nodes. Ring alone serves every collective.
DETERMINISTIC_VARIABLES = {"NCCL_ALGO": "Ring", "FLASH_ATTENTION_DETERMINISTIC": "1"}
_OUT_OF_MEMORY = (
    "out of memory|can't allocate memory|not enough memory"
    r"|_ALLOC(ATION)?_FAILED|Cuda failure 2\b|Failed to CUDA [cm]alloc"  # cuBLAS, cuDNN and NCCL
)


class Device:
    """Owns this rank's device, the precision, and the choice of kernels."""

    def __init__(self, settings: Settings, local_rank: int = 0) -> None:
        found = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.kind = found.type if settings.device == "auto" else settings.device
        if self.kind not in (found.type, "cpu"):
            raise InputError(f"device={self.kind}, but torch sees no such device here. Use device=auto.")
        self.torch = torch.device(self.kind)
        self.name = self.kind
        self.is_discrete = self.kind not in ("cpu", "mps")  # it has streams, and memory of its own
        self._module = torch.get_device_module(self.kind)
        self._callers_gpu: int | None = None
        self.precision: str = "fp32" if settings.precision == "auto" else settings.precision
        if self.kind == "mps" and self.precision == "fp64":
            raise InputError("MPS has no float64. Use device=cpu with precision=fp64.")
        if self.is_discrete:
            if self._module.is_initialized():
                self._callers_gpu = torch.accelerator.current_device_index()
            # A task that SLURM bound to its own GPU sees only that one.
            self.torch = torch.device(self.kind, local_rank % torch.accelerator.device_count())
            torch.accelerator.set_device_index(self.torch)
            self.name = f"{self.kind} ({self._module.get_device_name()})"
            self._copies = torch.Stream(self.torch)
            if settings.precision == "auto":
                is_native = self.kind != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
                self.precision = "bf16" if is_native else "fp16"
        self._deterministic = settings.deterministic
        self._compiled = settings.compile
        self.threads: int | None = None  # on the host, where the strategy fixes them

    @property
    def is_async(self) -> bool:
        """Whether the host only queues the device's work, and is free meanwhile."""
        return self.kind != "cpu"

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Choose kernels as the settings say, and put torch's choices back afterwards."""
        wanted = self._deterministic
        backends = torch.backends
        with ExitStack() as undo:

            def change(owner: object, name: str, value: object) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            if self.threads:
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("warn" if wanted else "default")
            undo.enter_context(default_variables(DETERMINISTIC_VARIABLES if wanted else {}))
            if self._compiled:
                undo.enter_context(compat.compiling_deterministically(wanted))
                undo.enter_context(compat.compiling_for_what_is_frozen())
                undo.enter_context(compat.compiling_recomputed_blocks())
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
            change(backends.cudnn, "benchmark", not wanted)
            if wanted:  # cuDNN's attention has no deterministic backward
                undo.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
                backends.cuda.enable_cudnn_sdp(False)
            if self._callers_gpu is not None:
                undo.callback(torch.accelerator.set_device_index, self._callers_gpu)
            if self.kind == "cuda":
                # cuBLAS is not deterministic without it.
                undo.enter_context(default_variables({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}))
                if wanted:
                    undo.enter_context(operators.strictly(operators.CUDA_ATTENTION))
                if self.precision in HALVES:
                    undo.enter_context(compat.tf32())
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision in HALVES:
            return torch.autocast(self.kind, HALVES[self.precision])
        return nullcontext()

    def seed(self, seed: int) -> None:
        seeds.apply(seed)
        if self.kind != "cpu":
            self._module.manual_seed(seed)

    def put(self, batch: Any) -> Any:
        """The batch, with its tensors on the device. An object that has a `to` method moves itself."""
        if self.kind == "cpu" and self.precision != "fp64" and is_flat(batch):
            return batch
        return map_tensors(batch, self._put, self._put_object)

    def _put(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.kind == "cpu":
            return self._cast(tensor.cpu()) if self.precision == "fp64" else tensor
        if self.kind == "mps":
            return remember(self._cast(tensor).to(self.torch), tensor)
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            # On a stream of its own, the copy overlaps the work that the last update left queued.
            pinned = tensor.contiguous().pin_memory()
            with self._copies:
                tensor = remember(pinned.to(self.torch, non_blocking=True), pinned)
            computing = torch.accelerator.current_stream()
            computing.wait_stream(self._copies)
            tensor.record_stream(computing)
        return self._cast(tensor.to(self.torch))

    def _put_object(self, value: Any) -> Any:
        # Its `to` gets no dtype: some take none, and others would cast their indices too.
        if self.kind == "mps":
            value = map_tensors(value, self._cast)
        if (moved := value.to(self.torch)) is None:  # it has moved in place
            moved = value
        return map_tensors(moved, self._cast) if self.precision == "fp64" else moved

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.precision == "fp64":
            return with_precision(tensor, torch.float64)
        if self.kind == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            return with_precision(tensor, torch.float32)
        return tensor

    def floats(self, values: Sequence[Any]) -> list[float]:
        """Scalars and one-element tensors as floats, for one synchronisation with the device."""
        if self.kind == "cpu":
            return [float(value) for value in values]
        on_device = [isinstance(value, torch.Tensor) and not value.is_cpu for value in values]
        wide = torch.float32 if self.kind == "mps" else torch.float64
        tensors = [
            value.reshape(()).to(wide) for value, there in zip(values, on_device, strict=True) if there
        ]
        fetched = iter(torch.stack(tensors).tolist() if tensors else [])
        return [
            next(fetched) if there else float(value) for value, there in zip(values, on_device, strict=True)
        ]

    def synchronize(self) -> None:
        if self.kind != "cpu":
            torch.accelerator.synchronize()

    def peak_memory(self) -> int:
        """In bytes: the most that the GPU, or on the CPU this process, has held."""
        if self.is_discrete:
            return int(self._module.max_memory_allocated())
        if self.kind == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "linux":  # where getrusage would count the peak of this process's parent
            with open("/proc/self/status") as status:
                for line in status:
                    if line.startswith("VmHWM"):
                        return int(line.split()[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def default_variables(values: dict[str, str]) -> Iterator[None]:
    """Inside, the environment has those of `values` that the user has not set."""
    with ExitStack() as undo:
        for name in values.keys() - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = values[name]
        yield


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    from_torch = type(error) in (RuntimeError, torch.AcceleratorError, torch.distributed.DistBackendError)
    return from_torch and bool(re.search(_OUT_OF_MEMORY, str(error)))


def crowded(error: BaseException) -> Memory | None:
    """The memory that has run out, if a neighbour may have taken it."""
    on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    memory: Memory = "host" if on_host else "gpu"
    return memory if is_out_of_memory(error) and neighbours.shares(memory) else None


def is_too_large(error: BaseException) -> bool:
    """Whether the work is out of memory by itself."""
    return is_out_of_memory(error) and not crowded(error)
