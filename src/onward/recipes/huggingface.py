"""`model=causal_lm`: a pretrained Hugging Face language model, whole or with LoRA adapters."""

import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward import InputError
from onward.recipes.checks import hf_extra, number, whole
from onward.recipes.tokenizers import Pretrained

# Set by the check before a launch, which builds on the meta device and never trains what it gets.
shapes_only = ContextVar("shapes_only", default=False)


def pretrained(kind: str, key: str, name: object, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`, for the name or folder that the setting `key` gives."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{key} is not set. Give a Hugging Face model's name or folder.")
    loader = getattr(hf_extra("transformers"), kind)
    try:
        return loader.from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise unloadable(key, name, error) from None


def unloadable(key: str, name: object, cause: object) -> InputError:
    first_line = str(cause).strip().partition("\n")[0].rstrip(".")
    return InputError(f"{key}={name} cannot be loaded: {first_line}. Check the name or folder.")


def without_weights(name: str) -> nn.Module:
    """The model's layers, from its config alone."""
    config = pretrained("AutoConfig", "model.name", name)
    folder = Path(name).expanduser()
    if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise unloadable("model.name", name, "it has no file of weights, such as model.safetensors")
    loader = hf_extra("transformers").AutoModelForCausalLM
    try:
        model: nn.Module = loader.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise unloadable("model.name", name, error) from None
    return model


def pretrained_tokenizer(key: str, name: object) -> Pretrained:
    tokenizer = pretrained("AutoTokenizer", key, name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # From a folder without tokenizer files, transformers builds one that knows only its special tokens.
    if backend is None or tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{key}={name} has no tokenizer.json with an end-of-text token. Name a model that has one."
        )
    return Pretrained(backend, tokenizer.eos_token_id)


def causal_lm(
    name: str,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | list[str] = "all-linear",
) -> nn.Module:
    """The Hugging Face model itself, so that an export has the keys that `from_pretrained` expects."""
    if torch.get_default_device().type == "meta" and not shapes_only.get():
        raise InputError(
            "memory.meta_init would replace the pretrained weights with random ones. Turn it off."
        )
    rank = whole("model.lora_rank", lora_rank, least=0)
    if shapes_only.get():
        model = without_weights(name)
    else:
        # Small updates vanish in half-precision weights. `precision` still sets the arithmetic.
        model = pretrained("AutoModelForCausalLM", "model.name", name, dtype=torch.float32)
    config: Any = model.config
    config.use_cache = False
    if rank:
        peft = hf_extra("peft")
        if isinstance(lora_targets, str) and lora_targets != "all-linear":
            lora_targets = [lora_targets]
        lora = peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank if lora_alpha is None else number("model.lora_alpha", lora_alpha),
            lora_dropout=number("model.lora_dropout", lora_dropout, below=1),
            target_modules=lora_targets,
            # GPT-2 stores its matrices transposed.
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
            task_type="CAUSAL_LM",
        )
        try:
            model = peft.get_peft_model(model, lora)
        except ValueError:
            layers = {path.rpartition(".")[2] for path, layer in model.named_modules() if is_matrix(layer)}
            raise InputError(
                f"model.lora_targets={lora_targets} does not name layers that LoRA can adapt. "
                f"Write all-linear, or choose from {', '.join(sorted(layers))}."
            ) from None
    return model.train()


def is_matrix(layer: nn.Module) -> bool:
    return any(weight.ndim == 2 for weight in layer.parameters(recurse=False))
