"""What torch's fused optimizers assume and do not check: they walk each tensor's memory from end to end."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.optim import Optimizer

from onward.parallel.mesh import is_shard, local

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_dense(parameter: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory once each, in any order of dimensions."""
    tensor = local(parameter)
    if tensor.layout is not torch.strided:
        return False
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def can_fuse(parameters: Sequence[nn.Parameter]) -> bool:
    # An integer parameter never has a gradient, but torch would refuse it.
    plain = all(
        each.dtype in _FLOATS and (is_shard(each) or type(each.detach()) is torch.Tensor) and is_dense(each)
        for each in parameters
    )
    return plain and not _overlap(each for each in parameters if each.numel() and not is_shard(each))


def _overlap(tensors: Iterable[torch.Tensor]) -> bool:
    stretches = sorted((each.data_ptr(), each.nbytes) for each in tensors if not each.is_meta)
    return any(start + size > following for (start, size), (following, _) in pairwise(stretches))


def align_gradients(optimizer: Optimizer) -> None:
    """Autograd lays a gradient out like its parameter, but a hook may put any tensor in its place."""
    for group in optimizer.param_groups:
        for each in group["params"] if group.get("fused") else ():
            gradient = each.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != each.stride():
                each.grad = torch.empty_like(each).copy_(gradient)
