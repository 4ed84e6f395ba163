"""All that a release of torch can break: what differs from 2.8 on, and every use of its private parts.

tests/backend/test_compat.py checks each private part, so that a new torch fails there first and by name.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

from onward.errors import InputError

Convolution = _ConvNd  # of any dimension, transposed or not
RunningNorm = _NormBase  # batch and instance norms
map_leaves = _pytree.tree_map  # of nested lists, tuples and dicts
leaves = _pytree.tree_leaves


def is_muon(target: object) -> bool:
    """torch has it from 2.9 on."""
    return isinstance(target, type) and issubclass(target, getattr(torch.optim, "Muon", ()))


# Tensors, modules and operators


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's part on this rank. Its own methods go through a dispatcher that costs tens of microseconds."""
    return getattr(tensor, "_local_tensor", tensor)


def without_memory(kind: Any, like: torch.Tensor) -> Any:
    """A tensor of that subclass which says that it is on the CPU, with the shape, strides and type of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
    )


def subclasses_ignored() -> Any:
    """A context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    """The live table of what `register_hook` has added."""
    return tensor._backward_hooks


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, which unlike its attributes takes any tensor."""
    return module._parameters


def buffer_names(module: nn.Module) -> set[str]:
    """With those that hold None."""
    return set(module._buffers)


def multiply_each(tensors: Sequence[torch.Tensor], factor: float) -> None:
    """In place, and on a GPU in one kernel."""
    torch._foreach_mul_(list(tensors), factor)


def norm_of_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(list(tensors))


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place, but for those made through `.data`."""
    return tensor._version


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A COO tensor's indices and values as they are. The public ones need it coalesced, which rounds."""
    return [tensor._indices(), tensor._values()]


def make_wrapper(kind: Any, shape: Sequence[int], **about: Any) -> torch.Tensor:
    """A tensor of a subclass that has no memory of its own, made without its constructor."""
    made: torch.Tensor = torch.Tensor._make_wrapper_subclass(kind, shape, **about)
    return made


def running_backward_node() -> Any:
    """The node of autograd's graph that this thread is running, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def replace_file_writer(writer: Callable[..., Any]) -> None:
    """For good, have `torch.save` call `writer` where it would open a file."""
    vars(torch._C)["PyTorchFileWriter"] = writer


def destroy_library(library: torch.library.Library) -> None:
    """Take back its kernels at once, and not when it is collected."""
    library._destroy()


@contextmanager
def tf32() -> Iterator[None]:
    """Inside, float32 matrix products may use TF32. From 2.9 on, torch keeps that choice by backend too."""
    backends: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    chosen = {each: each.fp32_precision for each in backends if hasattr(each, "fp32_precision")}
    for backend in chosen:  # torch refuses to tell the whole while a backend's choice contradicts it
        backend.fp32_precision = "ieee"
    whole = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(whole)
        for backend, precision in chosen.items():
            backend.fp32_precision = precision


# Process groups and FSDP


def default_store() -> Any:
    """That of a process group that a script has made itself."""
    return dist.distributed_c10d._get_default_store()


def flight_records() -> dict[str, bytes]:
    """This rank's last collectives and how far each has got, as JSON, for each backend that torch records."""
    names = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
    native = torch._C._distributed_c10d if dist.is_initialized() else None
    return {backend: getattr(native, name)() for backend, name in names.items() if hasattr(native, name)}


@contextmanager
def quiet_gloo() -> Iterator[None]:
    """Before torch 2.10, gloo announces each new group on every rank's standard output."""
    if torch.__version__ >= "2.10":
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def without_buffer_sync() -> dict[str, Any]:
    """DDP's argument for leaving each rank its own buffers."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def allow_uneven_use(root: Any) -> bool:
    """Let FSDP's ranks use different parameters. False if this torch cannot."""
    if able := hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
    return able


def average_gradients(unit: Any, device_kind: str) -> None:
    """Asked for the mean, the gloo of torch 2.8 gives the sum. So FSDP is to do the dividing itself."""
    if device_kind == "cpu" and torch.__version__ < "2.11":
        unit.set_force_sum_reduction_for_comms(True)


def make_root(root: Any) -> None:
    """FSDP takes the first unit that is called for the root, which would be a block if a hook called the model."""
    root._get_fsdp_state()._lazy_init()


def reduce_in_float32(unit: Any) -> None:
    """FSDP notes the gradients' type at the first call, and has none for a unit that is frozen just then."""
    state = unit._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
        group._orig_dtype = group._reduce_dtype = torch.float32


def forget_forward_pass(root: Any, *, with_gradients: bool) -> None:
    """Tell FSDP that no backward pass follows. Only one with gradients has left anything to forget."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    elif with_gradients:
        raise InputError(
            f"FSDP in torch {torch.__version__} cannot skip a batch whose loss is None or has no gradient. "
            "Return a loss for every batch, use strategy=ddp, or install torch 2.13."
        )


# The compiler


def is_being_compiled() -> bool:
    """Whether the compiler is at work on this thread. It tries operators out, unseen by `is_compiling`."""
    return torch._guards.CompileContext.try_get() is not None


def compile_only_inline(function: Any) -> None:
    """As with torch's own layers. Compiled on its own for each caller, it would soon pass the limit on recompiling."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


@contextmanager
def compiling_deterministically(wanted: bool) -> Iterator[None]:
    """Without Inductor's mode for this, a compiled reduction on a GPU is chosen by timing it."""
    from torch._inductor import config

    with config.patch({"deterministic": wanted} if hasattr(config, "deterministic") else {}):
        yield


@contextmanager
def compiling_for_what_is_frozen() -> Iterator[None]:
    """An older compiler keeps its graph when `requires_grad` changes, so an unfrozen layer would never train."""
    from torch._dynamo import config

    is_blind = torch.__version__ < "2.13"
    with config.patch({"skip_tensor_guards_with_matching_dict_tags": False} if is_blind else {}):
        yield


@contextmanager
def compiling_recomputed_blocks() -> Iterator[None]:
    """Otherwise one that sets an attribute, as the layers of transformers do, runs eagerly. It then sets it once."""
    from torch._dynamo import config

    name = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    with config.patch({name: True} if hasattr(config, name) else {}):
        yield


def compiler_cache() -> Path:
    """The folder in which Inductor keeps what it builds on this node."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()).resolve()


def delete_half_linked_libraries() -> None:
    """Inductor links in place, and would load for ever what a kill left there. A linker writes the header last."""
    root = compiler_cache()

    def has_header(library: Path) -> bool:
        with library.open("rb") as file:
            return any(file.read(4))

    for library in root.glob("??/*.so"):
        lock = root / "locks" / f"{library.name.partition('.')[0]}.lock"
        # Whoever holds the lock is linking it now, and another rank may have deleted it.
        with suppress(filelock.Timeout, FileNotFoundError):
            if not has_header(library):
                with filelock.FileLock(lock, timeout=0):
                    if not has_header(library):
                        library.unlink()


def compilations() -> tuple[int, int]:
    """How many graphs were traced, and how many Inductor has had to build. A backward pass may add one later."""
    if (utils := sys.modules.get("torch._dynamo.utils")) is None:
        return 0, 0
    return utils.counters["stats"]["unique_graphs"], utils.counters["inductor"]["fxgraph_cache_miss"]


@contextmanager
def headers_put_off() -> Iterator[None]:
    """Inductor precompiles its C++ headers even if it has every library. Inside, it does once a graph is new."""
    from torch._inductor import codecache

    if (precompile := getattr(codecache, "_precompile_header", None)) is None:
        yield
        return
    _, built = compilations()

    def if_needed(*arguments: Any, **options: Any) -> Any:
        return precompile(*arguments, **options) if compilations()[1] > built else None

    vars(codecache).update(_precompile_header=if_needed)
    try:
        yield
    finally:
        vars(codecache).update(_precompile_header=precompile)
