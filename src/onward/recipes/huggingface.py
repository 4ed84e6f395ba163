"""`model=causal_lm`: a Hugging Face language model, pretrained or from its config, whole or with LoRA adapters."""

import logging
import os
import re
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from onward import InputError, tokenizer_json
from onward.recipes.checks import flag, hf_extra, number, whole
from onward.recipes.tokenizers import Pretrained, from_json

log = logging.getLogger(__name__)

DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    "auto": "auto",
}
PLAIN_ATTENTION = ("sdpa", "eager")
KERNELS = r"^flex_attention$|^flash_attention_\d$|/"  # with a slash, a kernel on the Hub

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


def from_config(name: str, **options: Any) -> nn.Module:
    """The model's layers, with random weights."""
    config = pretrained("AutoConfig", "model.name", name)
    loader = hf_extra("transformers").AutoModelForCausalLM
    try:
        model: nn.Module = loader.from_config(config, trust_remote_code=False, **options)
    except ValueError as error:
        raise unloadable("model.name", name, error) from None
    return model


def pretrained_tokenizer(key: str, name: object) -> Pretrained:
    """The tokenizer that the setting `key` names: on the Hub, in a folder, or as a tokenizer.json."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"{key} is not set. Give a Hugging Face model's name or folder, or a tokenizer.json."
        )
    path = Path(name).expanduser()
    described = path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file()
    if path.is_file() and (described or path.name in ("config.json", "tokenizer_config.json")):
        path = path.parent
    has_settings = (path / "tokenizer_config.json").is_file()
    if not has_settings and not (path / "config.json").is_file() and (path / "tokenizer.json").is_file():
        path /= "tokenizer.json"
    if path.is_file():
        return bare_tokenizer(key, path)
    if not path.exists() and path.suffix == ".json":
        raise unloadable(key, name, "there is no such file")
    tokenizer = pretrained("AutoTokenizer", key, path if path.is_dir() else name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # From a folder without tokenizer files, transformers builds one that knows only its special tokens.
    known = backend is not None and len(tokenizer) > len(tokenizer.all_special_ids)
    if known and tokenizer.eos_token_id is None and (end := tokenizer_json.end_of(backend)) is not None:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    if not known or tokenizer.eos_token_id is None:
        raise InputError(
            f"{key}={name} has no tokenizer.json with an end-of-text token. Name a model that has one."
        )
    return Pretrained(backend, tokenizer.eos_token_id, tokenizer_json.settings_files(tokenizer))


def bare_tokenizer(key: str, path: Path) -> Pretrained:
    library = hf_extra("tokenizers")
    try:
        text = path.read_text("utf-8-sig")
        if text.startswith('{"type": "pretrained"'):  # from a checkpoint
            return cast(Pretrained, from_json(text))
        backend = library.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower kind
        raise unloadable(key, path, error) from None
    special = [index for index, token in backend.get_added_tokens_decoder().items() if token.special]
    special = [index for index in special if not re.search("unk|pad|mask", backend.id_to_token(index), re.I)]
    end = tokenizer_json.end_of(backend)
    if end is None and len(special) != 1:
        raise InputError(
            f"{key}={path} does not say which token ends a text. Name its folder, "
            'with a tokenizer_config.json that has {"eos_token": "..."}.'
        )
    return Pretrained(backend, special[0] if end is None else end)


def load(name: str, weights: bool, dtype: Any, attention: str | None) -> nn.Module:
    folder = Path(str(name)).expanduser()
    if (
        weights
        and folder.is_dir()
        and not any(f.suffix in (".safetensors", ".bin") for f in folder.iterdir())
    ):
        raise InputError(
            f"model.name={name} cannot be loaded: it has no file of weights, such as model.safetensors. "
            "Check the folder, or set model.pretrained=false to train from its config."
        )
    # A login node may lack the GPU and the package that a kernel needs.
    tried = attention is not None and (attention in PLAIN_ATTENTION or not shapes_only.get())
    options = {"attn_implementation": attention} if tried else {}
    try:
        if weights and not shapes_only.get():
            return cast(
                nn.Module, pretrained("AutoModelForCausalLM", "model.name", name, dtype=dtype, **options)
            )
        return from_config(name, **options, **({} if dtype == "auto" else {"dtype": dtype}))
    except (ImportError, InputError) as error:
        if not tried or not re.search("att(entio)?n", str(error).replace(str(name), ""), re.I):
            raise
        cause = str(error).strip().partition("\n")[0].removesuffix(" Check the name or folder.")
        raise InputError(
            f"model.attention={attention} does not work here. {cause} Try sdpa or eager."
        ) from None


def causal_lm(
    name: str,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | list[str] = "all-linear",
    dtype: str | None = "float32",
    attention: str | None = None,
    pretrained: bool = True,
) -> nn.Module:
    """The Hugging Face model itself, so that an export has the keys that `from_pretrained` expects."""
    if torch.get_default_device().type == "meta" and not shapes_only.get():
        raise InputError(
            "memory.meta_init would replace the weights of model=causal_lm with random ones. Turn it off."
        )
    rank = whole("model.lora_rank", lora_rank, least=0)
    frozen = DTYPES.get(str(dtype or "float32").removeprefix("torch."))
    if frozen is None:
        raise InputError(f"model.dtype={dtype} is unknown. Write float32, bfloat16, float16 or auto.")
    if not (attention is None or attention in PLAIN_ATTENTION or re.search(KERNELS, str(attention))):
        raise InputError(
            f"model.attention={attention} is unknown. Write sdpa, eager, flex_attention or flash_attention_2."
        )
    if not rank and frozen != torch.float32 and not shapes_only.get():
        log.info(f"Without LoRA all weights train, so model.dtype={dtype} leaves them in float32.")
    weights = flag("model.pretrained", pretrained) and not os.path.isfile(os.path.expanduser(str(name)))
    if not weights and Path(str(name)).suffix in (".safetensors", ".bin"):
        raise InputError(f"model.name={name} is a file of weights. Name its folder.")
    if not weights and not shapes_only.get():
        log.info(f"The model is built from the config of {name}, with random weights.")
    # Small updates vanish in half-precision weights, so peft too keeps its adapters in float32.
    model = load(name, weights, frozen if rank else torch.float32, attention)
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
        except ValueError as error:
            if not re.search("target.module", str(error), re.I):
                raise InputError(
                    f"peft cannot adapt {name}: {str(error).rstrip('.')}. Change the model.lora_ settings."
                ) from None
            layers = {path.rpartition(".")[2] for path, layer in model.named_modules() if is_matrix(layer)}
            raise InputError(
                f"model.lora_targets={lora_targets} does not name layers that LoRA can adapt. "
                f"Write all-linear, or choose from {', '.join(sorted(layers))}."
            ) from None
    return model.train()


def is_matrix(layer: nn.Module) -> bool:
    return any(weight.ndim == 2 for weight in layer.parameters(recurse=False))
