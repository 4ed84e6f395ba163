"""An accelerator named `sim`, for a process that has called `install`. There is no way back.

Its tensors are plain ones that lie in the host's memory, and its kernels are the CPU's. As with CUDA, it refuses to mix
them with the host's, has its own random generator and autocast, and can warn of each call that would wait for it.
It is built on private parts of torch 2.10 and later, which abort if an `autograd.Function` raises in its backward pass.
"""

import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist

NAME = "sim"
ENVIRONMENT = {"SIMULATED_DEVICE": "1"}  # gives it to a command that a `Project` starts

# CUDA waits in these, since the host needs a value, or the size of the result.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_ctc_loss"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
INDEXING = {"index", "_index_put_impl_"}
# CUDA's autocast, for the operators that models commonly use.
IN_HALF = """linear matmul mm bmm addmm baddbmm addbmm mv addmv einsum prelu scaled_dot_product_attention
    conv1d conv2d conv3d convolution"""
IN_FLOAT32 = """softmax.int log_softmax.int layer_norm group_norm nll_loss nll_loss2d mse_loss l1_loss kl_div
    binary_cross_entropy_with_logits exp log log1p rsqrt reciprocal softplus pow.Tensor_Scalar logsumexp
    sum sum.dim_IntList cumsum"""

aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_libraries = []  # their kernels last as long as they do


class DeviceModule:
    """`torch.sim`, which is to this device what `torch.cuda` is to a GPU."""

    Stream = torch.Stream
    Event = torch.Event

    def __init__(self):
        self.generator = torch.Generator()
        self.generator.seed()
        self.warns = False

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_device_name(self, device=None):
        return "simulated"

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def max_memory_allocated(self, device=None):
        return 0

    def empty_cache(self):
        pass

    def current_stream(self, device=None):
        return torch.accelerator.current_stream()

    def stream(self, stream):
        return nullcontext()

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        _wait("synchronize")

    def set_sync_debug_mode(self, mode):
        self.warns = mode == "warn"


def _wait(name):
    """Warns in CUDA's words, at the line that called torch."""
    if torch.sim.warns:
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((__file__, os.path.dirname(torch.__file__) + os.sep)):
            frame = frame.f_back
        message = f"called a synchronizing operation: {name}"
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)


# Two views of one memory


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    if isinstance(value, list | tuple):
        return [_on_host(each) for each in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_here(value):
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(value.untyped_storage().host, *layout)


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


# Kernels


def _run(operator, *arguments, **options):
    """The CPU's kernel, on the same memory."""
    host_arguments = _on_host(arguments)
    host_options = {name: _on_host(value) for name, value in options.items()}
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = operator(*host_arguments, **host_options)
    hosts = _tensors([host_arguments, *host_options.values()])
    given = dict(zip(map(id, hosts), _tensors([arguments, *options.values()]), strict=True))

    def bring_back(value):
        if isinstance(value, list | tuple):
            return type(value)(map(bring_back, value))
        if not isinstance(value, torch.Tensor):
            return value
        if (tensor := given.get(id(value))) is None:
            return _on_device(value)
        is_resized = _is_here(tensor) and (tensor.shape, tensor.stride()) != (value.shape, value.stride())
        return _point_at(tensor, value) if is_resized else tensor

    return bring_back(result)


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(torch.sim.get_rng_state())
    try:
        yield
    finally:
        torch.sim.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _compute(operator, *arguments, **options):
    name = operator.overloadpacket.__name__
    checked = [arguments[0], *arguments[2:]] if name in INDEXING else arguments
    if any(each.ndim and not _is_here(each) for each in _tensors([checked, *options.values()])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got sim and cpu.")
    if options.get("generator") is not None:
        raise RuntimeError(f"Expected a 'sim' device type for generator, but {operator} got 'cpu'.")
    if _must_wait(name, arguments, options):
        _wait(name)
    if name in ("remainder", "remainder_", "fmod", "fmod_") and not isinstance(arguments[1], torch.Tensor):
        operator = operator.overloadpacket.Scalar  # Python is given a number for torch's wrapper
    if name == "histc":  # CUDA's takes integers too
        return _run(operator, arguments[0].double(), *arguments[1:], **options).to(arguments[0].dtype)
    return _run(operator, *arguments, **options)


def _must_wait(name, arguments, options):
    if name in INDEXING:
        indices = list(_tensors(arguments[1]))
        masks = [each for each in indices if each.dtype in (torch.bool, torch.uint8)]
        is_number = name != "index" and arguments[2].is_cpu  # which is copied over, unless one mask places it
        fills = is_number and len(masks) == len(indices) == 1
        return any(each.is_cpu for each in indices) or (bool(masks or is_number) and not fills)
    if name == "_grouped_mm":  # as on an H100. Older GPUs always wait
        return arguments[0].dtype != torch.bfloat16
    if name == "histc":  # without a range
        return len(arguments) < 4
    if name == "repeat_interleave":
        return options.get("output_size") is None
    if name in ("masked_fill_", "index_fill_"):
        return _is_here(arguments[-1])
    return name in WAITING


def _copy(target, source, non_blocking=False):
    """A copy to the host counts even if it does not block, since nothing can read it without a wait."""
    if target.is_cpu or (isinstance(source, torch.Tensor) and source.is_cpu and not non_blocking):
        _wait("copy to the host" if target.is_cpu else "blocking copy from the host")
    _on_host(target).copy_(_on_host(source))
    return target


def _convert(tensor, *, device=None, non_blocking=False, pin_memory=None, **options):
    if device is not None and device.type == "meta":
        return aten._to_copy(_on_host(tensor), device=device, **options)
    converted = aten._to_copy(_on_host(tensor), **options)
    if device is not None and device.type == "cpu":
        _wait("copy to the host")
        return converted
    if tensor.is_cpu and not non_blocking:
        _wait("blocking copy from the host")
    return _on_device(converted)


def _collective(operator, *arguments, **options):
    """Gloo's, which is over by the time that it returns. DDP reads the result from the future."""
    result = operator(*_on_host(arguments), **options)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    future = torch.futures.Future()
    future.set_result(list(_tensors(arguments[:1])))
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (arguments[0], done) if isinstance(result, tuple) else done


def _autocast(operator, dtype, /, *arguments, **options):
    def cast(value):
        if isinstance(value, list):
            return list(map(cast, value))
        is_eligible = _is_here(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else value

    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)):
        return operator(*map(cast, arguments), **{name: cast(value) for name, value in options.items()})


def _find(name):
    """As in `aten::sum.dim_IntList`."""
    namespace, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _lazily(name):
    """A kernel that looks its operator up when it is first called, since most never are."""
    kernel = None

    def call(*arguments, **options):
        nonlocal kernel
        if kernel is None:
            operator = _find(name)
            if operator.is_view or name.startswith(("aten::set_.source", "aten::is_set_to")):
                kernel = partial(operator.redispatch, _CPU)  # these touch no values
            else:
                kernel = partial(_collective if name.startswith("c10d") else _compute, operator)
        return kernel(*arguments, **options)

    return call


def _register_kernels():
    """Operators that are left out are made of these by torch."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names += ["aten::convolution", "aten::convolution_backward", "aten::_grouped_mm"]
    kernels = {name: _lazily(name) for name in names if name.startswith(("aten::", "c10d::"))}
    kernels["aten::copy_"] = _copy
    kernels["aten::_to_copy"] = _convert
    kernels["aten::record_stream"] = lambda tensor, stream: None
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d", "_")}
    _libraries.extend(libraries.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the collectives' kernels are replaced
        for name, kernel in kernels.items():
            libraries[name.partition("::")[0]].impl(name, kernel, "PrivateUse1")
    libraries["aten"].impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or `Module.to` makes new parameters, and unties them
        libraries["aten"].impl("_has_compatible_shallow_copy_type", lambda a, b: a.is_meta == b.is_meta, key)
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((IN_HALF, None), (IN_FLOAT32, torch.float32)):
        for name in names.split():
            kernel = partial(_autocast, _find(f"aten::{name}"), dtype)
            libraries["aten"].impl(name, kernel, "AutocastPrivateUse1")


def _assign(tensor, index, value):
    """For CUDA alone, torch makes the number in `x[0] = 1` a tensor of the host's."""
    if _is_here(tensor) and isinstance(value, int | float):
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    torch._C.TensorBase.__setitem__(tensor, index, value)


def _replace_storage_method(name, ours):
    theirs = getattr(torch.UntypedStorage, name)

    def method(storage, *arguments):
        return (ours if storage.device.type == NAME else theirs)(storage, *arguments)

    setattr(torch.UntypedStorage, name, method)


def _clone_storage(storage):
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME, DeviceModule())
    _register_kernels()
    torch.autograd.set_multithreading_enabled(False)
    # A device that is written in Python has no other way to give torch these.
    torch._C._accelerator_synchronizeDevice = torch.sim.synchronize
    torch.Tensor.__setitem__ = _assign
    _replace_storage_method("clone", _clone_storage)
    _replace_storage_method("resize_", lambda storage, size: storage)  # with which FSDP frees and takes back
