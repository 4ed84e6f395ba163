"""`model=causal_lm` and `text_classifier`: Hugging Face's models, pretrained or from a config, the first with LoRA."""

import logging
import os
import re
import textwrap
from contextlib import nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from onward import InputError, deferred, tokenizer_json
from onward.errors import abridge
from onward.recipes import transformers_patches
from onward.recipes.checks import Count, Whole, checked, first_line, hf_extra, number
from onward.recipes.tokenizers import Pretrained, from_info, from_json

log = logging.getLogger(__name__)

DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
    "auto": "auto",
}
WEIGHTS = (".safetensors", ".bin")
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
    return InputError(f"{key}={name} cannot be loaded: {first_line(cause)}. Check the name or folder.")


def data_tokenizer(name: object, saved: str | None) -> Pretrained:
    """The tokenizer that the weights were trained with, or else the one that `data.tokenizer` names."""
    tokenizer = pretrained_tokenizer("data.tokenizer", name) if saved is None else from_json(saved)
    if not isinstance(tokenizer, Pretrained):
        raise InputError(
            "These weights were not trained with a tokenizer.json, which this data needs. "
            "Use the data that they were trained on: for characters, data=text."
        )
    return tokenizer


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


def load(
    name: str, weights: bool, dtype: Any, attention: str | None, decoder_only: bool
) -> tuple[Any, list[str]]:
    """The model, and the parameters that its files lack."""
    folder = Path(str(name)).expanduser()
    if weights and folder.is_dir() and not any(file.suffix in WEIGHTS for file in folder.iterdir()):
        raise InputError(
            f"model.name={name} cannot be loaded: it has no file of weights, such as model.safetensors. "
            "Check the folder, or set model.pretrained=false to train from its config."
        )
    config = pretrained("AutoConfig", "model.name", name)
    library = hf_extra("transformers")
    # Of these the library would load the decoder alone, or an encoder that sees what it is to predict.
    masked = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
    causal = getattr(config, "is_decoder", True) or getattr(config, "causal", False)
    if decoder_only and (config.is_encoder_decoder or (masked and not causal)):
        kind = "encoder-decoder" if config.is_encoder_decoder else "encoder"
        raise InputError(
            f"model.name={name} is an {kind}. model=causal_lm needs a decoder-only language model. "
            "To carry on a script's run that has trained this one, pass decoder_only=False."
        )
    # A login node may lack the GPU and the package that a kernel needs.
    tried = attention is not None and (attention in PLAIN_ATTENTION or not shapes_only.get())
    options: dict[str, Any] = {"attn_implementation": attention} if tried else {}
    try:
        if weights and not shapes_only.get():
            options |= {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
            quantised = getattr(config, "quantization_config", None)  # its loader works on the values
            with nullcontext() if quantised else deferred.deferring(hf_extra("transformers.modeling_utils")):
                model, report = pretrained("AutoModelForCausalLM", "model.name", name, **options)
            deferred.fill(model.buffers())
            return model, sorted(dict(model.named_parameters()).keys() & report["missing_keys"])
        options |= {} if dtype == "auto" else {"dtype": dtype}
        try:
            return library.AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options), []
        except ValueError as error:
            raise unloadable("model.name", name, error) from None
    except (ImportError, InputError) as error:
        if not tried or not re.search("att(entio)?n", str(error).replace(str(name), ""), re.I):
            raise
        cause = str(error).strip().partition("\n")[0].removesuffix(" Check the name or folder.")
        raise InputError(
            f"model.attention={attention} does not work here. {cause} Try sdpa or eager."
        ) from None


@checked("model")
def causal_lm(
    name: str,
    lora_rank: Whole = 0,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | list[str] = "all-linear",
    dtype: str | None = "float32",
    attention: str | None = None,
    pretrained: bool = True,
    vocab_size: Count | None = None,
    tokenizer: Any = None,
    new_token_ids: list[int] | None = None,
    decoder_only: bool = True,
    use_kernels: bool = False,
) -> nn.Module:
    """The Hugging Face model itself, so that an export has the keys that `from_pretrained` expects.

    The data gives `vocab_size` and `tokenizer`, and the embeddings grow to fit. LoRA also trains the rows of
    `new_token_ids`, by default those of the tokens that the base does not have.
    """
    arguments = dict(locals())
    weights = pretrained and not os.path.isfile(os.path.expanduser(str(name)))
    if torch.get_default_device().type == "meta" and not shapes_only.get():
        if not weights:
            raise InputError(
                "memory.meta_init cannot draw the random weights of model=causal_lm. Turn it off."
            )
        with torch.device("cpu"):  # a rank reads only its shard in any case
            return causal_lm(**arguments)
    frozen = DTYPES.get(str(dtype or "float32").removeprefix("torch."))
    if frozen is None:
        raise InputError(f"model.dtype={dtype} is unknown. Write float32, bfloat16, float16 or auto.")
    if not (attention is None or attention in PLAIN_ATTENTION or re.search(KERNELS, str(attention))):
        raise InputError(
            f"model.attention={attention} is unknown. Write sdpa, eager, flex_attention or flash_attention_2."
        )
    if not lora_rank and frozen != torch.float32 and not shapes_only.get():
        log.info(f"Without LoRA all weights train, so model.dtype={dtype} leaves them in float32.")
    if not weights and Path(str(name)).suffix in WEIGHTS:
        raise InputError(f"model.name={name} is a file of weights. Name its folder.")
    if not weights and not shapes_only.get():
        log.info(f"The model is built from the config of {name}, with random weights.")
    # Small updates vanish in half-precision weights, so peft too keeps its adapters in float32.
    model, missing = load(name, weights, frozen if lora_rank else torch.float32, attention, decoder_only)
    if missing:
        lack = f"model.name={name} has no weights for {abridge(missing, 3)}"
        if lora_rank:
            raise InputError(
                f"{lack}, which LoRA would leave random. Name a language model, or set model.lora_rank=0."
            )
        log.warning(f"{lack}, so those start at random.", extra={"kept": True})
    for config in (model.config, model.config.get_text_config()):
        config.use_cache = False
    if use_kernels and not shapes_only.get():
        try:
            model.set_use_kernels(True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"model.use_kernels does not work here: {first_line(error)}. Turn it off."
            ) from None
    rows = model.get_input_embeddings().weight.size(0)
    size = max(rows, vocab_size or 0)
    if weights and tokenizer is None and size > 1.1 * rows:
        raise InputError(
            f"The data has {size} tokens and {name} has {rows}, so its ids seem to be another tokenizer's. "
            "Tokenize it with the model's own, or set model.pretrained=false."
        )
    if new_token_ids is None:
        changed = (
            unknown_ids(name, tokenizer, grows=size > rows) if weights and (lora_rank or size > rows) else []
        )
        new_token_ids = sorted({*changed, *range(rows, size)})
    if size > rows:
        model.resize_token_embeddings(size, mean_resizing=weights and not shapes_only.get())
    if lora_rank:
        alpha = 2 * lora_rank if lora_alpha is None else number("model.lora_alpha", lora_alpha)
        dropout = number("model.lora_dropout", lora_dropout, below=1)
        model = adapt(model, lora_targets, new_token_ids, r=lora_rank, lora_alpha=alpha, lora_dropout=dropout)
    transformers_patches.apply(model)
    return cast(nn.Module, model.train())


causal_lm.takes_config_file = True  # type: ignore[attr-defined]  # `name` may be a config.json


def text_classifier(
    name: str, class_names: list[str], vocab_size: int, context: int, pad_token_id: int | None = None
) -> nn.Module:
    """A pretrained model under a head for the data's classes. Its config has their names, and so has an export."""
    config = pretrained("AutoConfig", "model.name", name)
    config.id2label = dict(enumerate(class_names))
    config.label2id = {label: index for index, label in enumerate(class_names)}
    config.problem_type = "single_label_classification"
    text = config.get_text_config()
    text.pad_token_id = pad_token_id  # by it, a decoder finds each row's last token
    if hasattr(text, "use_cache"):
        text.use_cache = False
    if 0 < (limit := getattr(text, "max_position_embeddings", 0)) < context:
        raise InputError(f"{name} takes {limit} tokens at most, and data.context is {context}. Lower it.")
    if text.vocab_size < vocab_size:
        raise InputError(
            f"The data has {vocab_size} tokens and {name} has {text.vocab_size}. Use the model's own tokenizer."
        )
    kind = "AutoModelForSequenceClassification"
    options = {"config": config, "dtype": torch.float32}
    if not shapes_only.get() and not os.path.isfile(os.path.expanduser(name)):
        return _under_new_head(kind, name, options)
    try:
        return cast(
            nn.Module, getattr(hf_extra("transformers"), kind).from_config(**options, trust_remote_code=False)
        )
    except ValueError as error:
        raise unloadable("model.name", name, error) from None


text_classifier.takes_config_file = True  # type: ignore[attr-defined]


def _under_new_head(kind: str, name: str, options: dict[str, Any]) -> nn.Module:
    """The library would report the head as untrained, even where a checkpoint is about to fill it."""
    library_log = hf_extra("transformers").logging.get_logger()
    level = library_log.level
    library_log.setLevel(logging.ERROR)
    options = {**options, "ignore_mismatched_sizes": True, "use_kernels": False, "output_loading_info": True}
    try:
        model, report = pretrained(kind, "model.name", name, **options)
    finally:
        library_log.setLevel(level)
    drawn = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    if body := sorted(
        key for key in drawn if key.startswith(model.base_model_prefix) and "pooler" not in key
    ):
        raise InputError(
            f"model.name={name} has no fitting weights for {abridge(body, 3)}. Check the folder."
        )
    return cast(nn.Module, model.train())


def unknown_ids(name: str, tokenizer: Any, *, grows: bool) -> list[int]:
    """The ids at which the base's own tokenizer has another token, or none. A base often has rows to spare."""
    ours = from_info(tokenizer)
    if not isinstance(ours, Pretrained):
        return []
    try:
        theirs = pretrained_tokenizer("model.name", name).backend.get_vocab()
    except InputError as error:
        log.debug(f"The data's tokenizer is not compared with the base's. {error}")
        return []
    ids = [index for token, index in ours.backend.get_vocab().items() if theirs.get(token) != index]
    if grows and len(ours) - len(ids) < len(theirs) / 2:
        raise InputError(
            f"The data's tokenizer is not that of {name} with tokens added, so the embeddings would stand for "
            "the wrong tokens. Leave out data.tokenizer, or set model.pretrained=false."
        )
    return ids


def adapt(model: Any, targets: str | list[str], token_ids: list[int], **settings: Any) -> nn.Module:
    peft = hf_extra("peft")
    names = {module: path for path, module in model.named_modules()}
    matrices = [name for name, each in model.named_parameters(remove_duplicate=False) if each.ndim == 2]
    choices = {name.split(".")[-2] for name in matrices if name.endswith(".weight")}
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    targets = [targets] if isinstance(targets, str) and targets != "all-linear" else targets
    # An adapter on a table trains all its rows. peft itself follows a tie.
    adapted = tuple(f".{each}" for each in targets) if targets != "all-linear" else ()
    tables = [each for each in (embeddings, head) if each and not f".{names[each]}".endswith(adapted)]
    if token_ids and head is not None and head.weight is embeddings.weight:
        if len(tables) == 1:
            raise InputError(
                f"Added tokens must train in {names[embeddings]} and in {names[head]}, which are tied. "
                "Name both in model.lora_targets, or neither."
            )
        del tables[1:]
    rows = {names[table]: list(token_ids) for table in tables if token_ids}
    # Llama 4's is a linear layer that returns its choices too.
    routers = [
        path
        for layer, path in names.items()
        if isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Router")
    ]
    lora = peft.LoraConfig(
        exclude_modules=routers or None,
        target_modules=targets,
        trainable_token_indices=rows or None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in names),  # GPT-2's are transposed
        task_type="CAUSAL_LM",
        **settings,
    )
    try:
        return cast(nn.Module, peft.get_peft_model(model, lora))
    except (ValueError, TypeError) as error:
        reason = textwrap.shorten(str(error), 400).rstrip(".")
        choices -= set(re.findall(r"\w+", reason.partition("Incompatible modules")[2]))
        raise InputError(
            f"peft cannot adapt {model.name_or_path} with model.lora_targets={targets}: {reason}. "
            f"Change the model.lora_ settings; for targets, choose from {', '.join(sorted(choices))}."
        ) from None
