"""`model=causal_lm` and `text_classifier`: Hugging Face's models, pretrained or from a config, the first with LoRA."""

import copy
import logging
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import onward
from onward import InputError, deferred, tokenizer_json
from onward.errors import abridge
from onward.recipes import transformers_patches
from onward.recipes.checks import Count, Whole, checked, first_line, hf_extra, number
from onward.recipes.tokenizers import Pretrained, as_transformers, from_info, from_json
from onward.run.files import holds_result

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
    if kind == "AutoTokenizer" and holds_result(name):
        return as_transformers(pretrained_tokenizer(key, name))
    loader = getattr(hf_extra("transformers"), kind)
    try:
        return loader.from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise unloadable(key, name, error) from None


def unloadable(key: str, name: object, cause: object) -> InputError:
    folder = Path(str(name)).expanduser()
    folder = folder if folder.exists() or len(folder.parts) == 1 else folder.parent
    runs = sorted(str(file.parent) for kind in ("run", "sweep") for file in folder.glob(f"*/{kind}.json"))
    hint = f" The runs there are {abridge(runs)}." if runs else ""
    return InputError(f"{key}={name} cannot be loaded: {first_line(cause)}. Check the name or folder.{hint}")


@contextmanager
def _naming(key: str, name: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}={name} cannot be loaded: {str(error).rstrip('.')}.") from None


class Weights:
    """What `model.name` stands for: a name on the Hub, a folder, or the result of a run or a sweep.

    `saved` describes the model of a checkpoint that began from such a result. That checkpoint has all the
    weights, so the run that they came from may be gone, or have trained further.
    """

    def __init__(self, name: str, saved: dict[str, Any] | None = None) -> None:
        self.name = name
        self.saved = saved if saved and saved["given_name"] == str(name) else None
        with _naming("model.name", name):
            self.run = onward.Run(name).as_base() if not self.saved and holds_result(name) else None
            self._about = self.run.describe() if self.run else self.saved

    def config(self) -> Any:
        if self._about is None:
            return pretrained("AutoConfig", "model.name", self.name)
        described = copy.deepcopy(self._about["config"])
        return hf_extra("transformers").CONFIG_MAPPING[described["model_type"]].from_dict(described)

    def load(self, kind: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """The model of that class, or Auto class's name, and the library's report of its keys."""
        options |= {"use_kernels": False, "output_loading_info": True}
        if self.run is None:
            model, report = pretrained(kind, "model.name", self.name, **options)
            return model, report
        with _naming("model.name", self.name):
            self._about, weights = self.run.load()
        config = options.pop("config", None) or self.config()
        if isinstance(kind, str):
            with torch.device("meta"):
                kind = type(self.untrained(kind, copy.deepcopy(config)))
        options |= {"dtype": config.dtype} if options.get("dtype") == "auto" else {}
        model, report = kind.from_pretrained(None, config=config, state_dict=weights, **options)
        return self._marked(model), report

    def untrained(self, kind: str, config: Any, **options: Any) -> Any:
        loader = getattr(hf_extra("transformers"), kind)
        try:
            with hf_extra("transformers.initialization").no_init_weights() if self.saved else nullcontext():
                model = loader.from_config(config, trust_remote_code=False, **options)
        except ValueError as error:
            raise unloadable("model.name", self.name, error) from None
        if self.saved:
            model.tie_weights()
            self._marked(model).awaits_checkpoint = True
        return model

    def _marked(self, model: Any) -> Any:
        about = self._about or {}
        model.name_or_path = model.config.name_or_path = str(self.name)
        model.started_from = about["started_from"]
        if about["generation"] and model.can_generate():
            model.generation_config = hf_extra("transformers").GenerationConfig(**about["generation"])
        return model


def data_tokenizer(name: object, saved: str | None, special_tokens: object = None) -> Pretrained:
    """The tokenizer that the weights were trained with, or else the one that `data.tokenizer` names."""
    tokenizer = pretrained_tokenizer("data.tokenizer", name) if saved is None else from_json(saved)
    if not isinstance(tokenizer, Pretrained):
        raise InputError(
            "These weights were not trained with a tokenizer.json, which this data needs. "
            "Use the data that they were trained on: for characters, data=text."
        )
    add_special_tokens(tokenizer, special_tokens)
    return tokenizer


def add_special_tokens(tokenizer: Pretrained, given: object) -> None:
    """Those that it has keep their ids, so that a later stage may name them again."""
    tokens: Any = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(tokens, Sequence) or not all(isinstance(each, str) and each.strip() for each in tokens):
        raise InputError(
            f'data.special_tokens={given} is no list of texts. Write it as \'data.special_tokens=["<a>","<b>"]\'.'
        )
    added = {each.content for each in tokenizer.backend.get_added_tokens_decoder().values()}
    new = [each for each in dict.fromkeys(tokens) if each not in added]
    if ordinary := [
        each for each in new if each.isalnum() and tokenizer.backend.token_to_id(each) is not None
    ]:
        raise InputError(
            f"data.special_tokens has {abridge(ordinary)}, which is ordinary text to this tokenizer, and would be "
            f"cut out of every word and reply. Choose a form such as <|{ordinary[0]}|>."
        )
    if new and tokenizer.files:  # its settings list them too, and some classes go by that list
        theirs = as_transformers(tokenizer)
        theirs.add_special_tokens({"extra_special_tokens": new}, replace_extra_special_tokens=False)
        tokenizer.files |= tokenizer_json.settings_files(theirs)
    tokenizer.backend.add_special_tokens(new)


def pretrained_tokenizer(key: str, name: object) -> Pretrained:
    """The tokenizer that the setting `key` names: on the Hub, in a folder, or as a tokenizer.json."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"{key} is not set. Give a Hugging Face model's name or folder, or a tokenizer.json."
        )
    if holds_result(name):
        with _naming(key, name):
            kept = onward.Run(name).as_base().tokenizer
            if not isinstance(kept, Pretrained):
                raise InputError("it kept no tokenizer.json. Name one as data.tokenizer")
        return Pretrained(kept.backend, kept.end, kept.files, split=kept.split)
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
    source: Weights, weights: bool, dtype: Any, attention: str | None, decoder_only: bool
) -> tuple[Any, list[str]]:
    """The model, and the parameters that its files lack."""
    name = source.name
    folder = Path(str(name)).expanduser()
    if (
        weights
        and folder.is_dir()
        and not source.run
        and not any(file.suffix in WEIGHTS for file in folder.iterdir())
    ):
        raise InputError(
            f"model.name={name} cannot be loaded: it has no file of weights, such as model.safetensors. "
            "Check the folder, or set model.pretrained=false to train from its config."
        )
    config = source.config()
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
            quantised = getattr(config, "quantization_config", None)  # its loader works on the values
            in_files = not (quantised or source.run)
            with deferred.deferring(hf_extra("transformers.modeling_utils")) if in_files else nullcontext():
                model, report = source.load("AutoModelForCausalLM", dtype=dtype, **options)
            deferred.fill(model.buffers())
            return model, sorted(dict(model.named_parameters()).keys() & report["missing_keys"])
        options |= {} if dtype == "auto" else {"dtype": dtype}
        return source.untrained("AutoModelForCausalLM", config, **options), []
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
    saved_base: dict[str, Any] | None = None,
) -> nn.Module:
    """The Hugging Face model itself, so that an export has the keys that `from_pretrained` expects.

    The data gives `vocab_size` and `tokenizer`, and the embeddings grow to fit. LoRA also trains the rows of
    `new_token_ids`, by default those of the tokens that the base does not have. A checkpoint gives `saved_base`.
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
    source = Weights(name, saved_base)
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
    weights = weights and not source.saved
    model, missing = load(source, weights, frozen if lora_rank else torch.float32, attention, decoder_only)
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
    name: str,
    class_names: list[str],
    vocab_size: int,
    context: int,
    pad_token_id: int | None = None,
    saved_base: dict[str, Any] | None = None,
) -> nn.Module:
    """A pretrained model under a head for the data's classes. Its config has their names, and so has an export."""
    source = Weights(name, saved_base)
    config = source.config()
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
    if not (shapes_only.get() or source.saved or os.path.isfile(os.path.expanduser(name))):
        return _under_new_head(kind, source, options)
    return cast(nn.Module, source.untrained(kind, **options))


text_classifier.takes_config_file = True  # type: ignore[attr-defined]


def _under_new_head(kind: str, source: Weights, options: dict[str, Any]) -> nn.Module:
    """The library would report the head as untrained, even where a checkpoint is about to fill it."""
    library_log = hf_extra("transformers").logging.get_logger()
    level = library_log.level
    library_log.setLevel(logging.ERROR)
    try:
        model, report = source.load(kind, ignore_mismatched_sizes=True, **options)
    finally:
        library_log.setLevel(level)
    drawn = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    if body := sorted(
        key for key in drawn if key.startswith(model.base_model_prefix) and "pooler" not in key
    ):
        raise InputError(
            f"model.name={source.name} has no fitting weights for {abridge(body, 3)}. Check the folder."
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
