"""Looking into a model: its weights, ties, modes and blocks."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from onward.backend.tensors import plain_key
from onward.errors import InputError, suggest


def weights(model: nn.Module) -> dict[str, Any]:
    """The live tensors of the model's state, under plain keys."""
    return {plain_key(name): value for name, value in model.state_dict(keep_vars=True).items()}


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Under plain keys. The model's own is empty."""
    return {plain_key(name): module for name, module in model.named_modules()}


def aliases(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters under plain keys, a tied one under each of its names."""
    return {plain_key(name): each for name, each in model.named_parameters(remove_duplicate=False)}


def dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """Each parameter's type. For a complex one, that of its parts."""
    return {plain_key(name): each.dtype.to_real() for name, each in model.named_parameters()}


def changed_dtypes(
    model: nn.Module, saved: Mapping[str, torch.dtype]
) -> dict[str, tuple[torch.dtype, torch.dtype]]:
    """The old and new type of each parameter whose precision is not what it was."""
    return {name: (saved[name], now) for name, now in dtypes(model).items() if saved.get(name, now) != now}


def ties(model: nn.Module) -> list[list[str]]:
    """The groups of names that share a parameter."""
    names: dict[int, list[str]] = {}
    for name, parameter in aliases(model).items():
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def sparse_embeddings(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights that get sparse gradients, by the name of their layer."""
    return {
        name: module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and module.weight.requires_grad
    }


def modes(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(wanted: Mapping[nn.Module, bool]) -> None:
    """Through `train`, which a module may override to drop a cache or to unmerge an adapter. Parents first."""
    for module, training in wanted.items():
        if module.training != training:
            module.train(training)
            module.training = training


def settle_kernels(model: nn.Module) -> None:
    """transformers chooses Hub kernels for a model's device only when its mode changes, as at an evaluation."""
    for module in model.modules():
        if getattr(module, "use_kernels", False) is True:
            before = modes(module)
            try:
                module.train(not module.training)
                set_modes(before)
            except (OSError, ValueError) as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                raise InputError(
                    f"The Hub kernels of {type(module).__name__} cannot be loaded: {cause}. "
                    "Set model.use_kernels=false, or pass use_kernels=False to your own from_pretrained."
                ) from None


def find_blocks(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """The outermost modules that `patterns` name, or else the repeated layers. None shares a parameter."""
    named = {name: module for name, module in modules(model).items() if name}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise InputError(f"memory.blocks: {pattern} matches no module. {suggest(pattern, named)}")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks: dict[str, nn.Module] = {}
    for name, module in named.items():
        parent = named.get(name.rpartition(".")[0], model)
        if patterns:
            wanted = any(fnmatchcase(name, pattern) for pattern in patterns)
        else:
            listed = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
            wanted = listed and sum(type(sibling) is type(module) for sibling in parent.children()) > 1
        own = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        separate = own and all(uses[key] == count for key, count in own.items())
        has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if wanted and separate and has_forward and not any(name.startswith(f"{outer}.") for outer in blocks):
            blocks[name] = module
    return list(blocks.values())


def materialise(module: nn.Module, device: torch.device) -> None:
    """Give real memory to whatever in `module` is on the meta device, and initialise it, children first.

    What no `reset_parameters` fills stays NaN, so that it cannot pass for a weight.
    """
    made: dict[torch.Tensor, torch.Tensor] = {}

    def visit(node: nn.Module) -> bool:
        fresh = [visit(child) for child in node.children()]
        own = [
            *node.named_parameters(recurse=False, remove_duplicate=False),
            *node.named_buffers(recurse=False),
        ]
        for name, tensor in own:
            if tensor.is_meta:
                if tensor not in made:
                    fill = torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0
                    real = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
                    made[tensor] = (
                        nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
                    )
                setattr(node, name, made[tensor])
                fresh.append(True)
        if any(fresh) and callable(reset := getattr(node, "reset_parameters", None)):
            reset()
        return any(fresh)

    visit(module)
