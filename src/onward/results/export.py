"""Writes the file or the folder of `onward export`, which appears whole or not at all."""

import json
import logging
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint import huggingface, tensor_files
from onward.checkpoint.reader import data_seed_of, tokenizer_of
from onward.errors import InputError, abridge
from onward.recipes import tokenizers
from onward.recipes.checks import hf_extra
from onward.results.checkpoint_source import CheckpointSource
from onward.results.export_model import ONE_FILE, SavedModel, is_close, rounded, stock_class
from onward.results.loading import SavedJob
from onward.run import disk, files
from onward.tokenizer_json import dumps, same_vocabulary

log = logging.getLogger(__name__)

_LARGEST_MADE_DENSE = 1 << 28  # elements
_PICKLE = 'Save the whole state with torch.save(onward.Run(RUN).weights(), "model.pt").'
# Settings of a generation config that change even a greedy text.
_STEERING = (
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "penalty_alpha"),
    *("encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens", "stop_strings"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "exponential_decay_length_penalty", "guidance_scale"),
)


def write_file(source: CheckpointSource, target: Path, *, ema: bool | None, dtype: str | None) -> str:
    """Returns what was written, in words."""
    checkpoint = source.checkpoint
    job = SavedJob(checkpoint)
    with job.reader:
        tensors = _storable(job.weights(ema))
    if dtype is not None:
        tensors = {name: rounded(name, each, dtype) for name, each in tensors.items()}
    about = {"tokenizer": tokenizer_of(checkpoint), "data_seed": data_seed_of(checkpoint)}
    metadata = {key: str(value) for key, value in about.items() if value is not None}
    with files.appearing(target, checkpoint.path) as temporary:
        tensor_files.write(temporary, tensors, metadata)
    return f"{len(tensors)} tensors"


def _storable(weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A model's state as one file can hold it, in forms that `load_weights` reads. Says what it changes."""
    tensors = {}
    changed: dict[str, list[str]] = {}
    for key, value in weights.items():
        if value is None:
            changed.setdefault("Left out, since they are None", []).append(key)
            continue
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{key} is a {type(value).__name__}, which safetensors cannot hold. {_PICKLE}")
        if value.layout is not torch.strided:
            if value.numel() > _LARGEST_MADE_DENSE:
                raise InputError(f"{key} is sparse, and too large to write dense for safetensors. {_PICKLE}")
            changed.setdefault("Written dense, since safetensors has no sparse tensors", []).append(key)
            value = value.to_dense()
        if value.is_complex() and value.dtype != torch.complex64:
            changed.setdefault(
                f"Written as pairs of floats, since safetensors has no {value.dtype}", []
            ).append(key)
            value = torch.view_as_real(value)
        tensors[key] = value
    for change, keys in changed.items():
        log.warning(f"{change}: {abridge(keys)}.")
    return tensors


def write_folder(
    source: CheckpointSource, target: Path, *, adapter: bool, ema: bool | None, dtype: str | None
) -> str:
    """As `write_file`, for Hugging Face's libraries. `target` is absolute, and is not there yet or is empty."""
    source.enter()
    job = SavedJob(source.checkpoint)
    with source.code(required=False).active():
        with job.reader:
            weights = job.weights(ema)
            about = _description(source, job)
            if adapter and not about["adapters"]:
                raise InputError(
                    f"{source} has no adapter, since it trained the model's own weights. Leave out --adapter."
                )
            hf_extra("transformers").logging.disable_progress_bar()
            saved = SavedModel(about, weights, job.reader.state("model", "ties"))
        kind = "averaged weights" if ema is not False and job.reader.has_average() else "weights"
        base = _base_of(about)
        with _appearing(target, job.checkpoint.path) as folder:
            stops = _write_tokenizer(folder, job, base)
            replace_foreign_ids(saved, job.tokenizer)
            if adapter:
                saved.write_adapter(folder, base)
                _write_generation(folder, saved, stops, job.tokenizer)
                return f"the adapter's {kind}, for the base {base},"
            dtype = dtype or saved.exact_dtype()
            saved.write_merged(folder, dtype)
            _write_generation(folder, saved, stops, job.tokenizer)
            _require_same_without_code(folder, about)
        return f"the {kind} in {dtype}{', with the adapter merged,' * bool(about['adapters'])}"


def _description(source: CheckpointSource, job: SavedJob) -> dict[str, Any]:
    about = huggingface.description(job.checkpoint)
    if about is None and "model" in job.checkpoint.config():  # it may be older than descriptions
        about = json.loads(huggingface.describe(job.build_model()) or "null")
    if about is None:
        raise InputError(
            f"A folder is for one Hugging Face model, and {source} does not record one. {ONE_FILE}"
        )
    return about


def _base_of(about: Mapping[str, Any]) -> str:
    """The launch directory may have moved, and the base with it."""
    moved = os.path.exists(about["given_name"]) and not os.path.exists(about["name"])
    return str(os.path.abspath(about["given_name"]) if moved else about["name"])


def _write_tokenizer(folder: Path, job: SavedJob, base: str) -> list[int]:
    """Returns the ids at which the run's own generation stops."""
    text = job.tokenizer_json
    saved = job.tokenizer
    if text is not None and not hasattr(saved, "save_pretrained"):
        log.warning("The run's tokenizer is not one of Hugging Face's, so the folder has none.")
        return []
    chosen = saved
    if not getattr(saved, "files", None):  # the vocabulary alone, or nothing
        data = job.checkpoint.config().get("data")
        named = data.get("tokenizer") if isinstance(data, Mapping) else None
        for found in filter(None, map(_published_tokenizer, [named, base])):
            if text is None or same_vocabulary(text, dumps(found) or ""):
                chosen = found
                break
    if chosen is None:
        log.warning(
            'The run kept no tokenizer, so the folder has none. Put yours in Data(info={"tokenizer": ...}).'
        )
        return []
    if text is None:
        log.info(f"The run kept no tokenizer, so the folder has that of {chosen.name_or_path}.")
    chosen.save_pretrained(folder)
    return [] if saved is None else [each for each in (*saved.stops, saved.end) if each is not None]


def _published_tokenizer(name: object) -> Any:
    if not isinstance(name, str) or not name:
        return None
    try:
        found = hf_extra("transformers").AutoTokenizer.from_pretrained(
            os.path.expanduser(name), trust_remote_code=False
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        log.debug(f"{name} has no tokenizer: {error}")
        return None
    # For a folder that has none, the library makes one up of special tokens.
    return found if len(found) > len(found.all_special_ids) else None


def replace_foreign_ids(saved: SavedModel, tokenizer: Any) -> None:
    """A config that was written for another vocabulary would begin and end generation at ordinary words."""
    generation = saved.about["generation"] or {}
    ends = generation.get("eos_token_id")
    if ends is None or not isinstance(tokenizer, tokenizers.Pretrained) or tokenizer.end is None:
        return
    special = {tokenizer.end, *tokenizer.stops, *tokenizer.backend.get_added_tokens_decoder()}
    if special.isdisjoint(ends if isinstance(ends, list) else [ends]):
        ids = {"bos_token_id": tokenizer.start, "eos_token_id": tokenizer.end}
        saved.base.config.update(ids)  # not its padding, which some layers are built around
        generation.update(ids, pad_token_id=tokenizer.end)


def _write_generation(folder: Path, saved: SavedModel, stops: list[int], tokenizer: Any) -> None:
    if (generation := saved.about["generation"]) is None:
        return
    if steering := [key for key in _STEERING if generation.get(key)]:
        log.info(f"The base's {abridge(steering)} would change the run's text, so the folder has none.")
    left_out = ("use_cache", "_from_model_config", *_STEERING)
    generation = {key: value for key, value in generation.items() if key not in left_out}
    size = getattr(saved.base.config.get_text_config(), "vocab_size", 0)
    if hasattr(tokenizer, "save_pretrained") and size > len(tokenizer):  # a padded vocabulary
        generation["suppress_tokens"] = list(range(len(tokenizer), size))
    (folder / "generation_config.json").write_text(json.dumps(with_stops(generation, stops), indent=2) + "\n")


def with_stops(generation: dict[str, Any], stops: Sequence[int | None]) -> dict[str, Any]:
    ends = generation.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    wanted = [each for each in dict.fromkeys([*stops, *ends]) if each is not None]
    return {**generation, "eos_token_id": wanted} if set(wanted) - set(ends) else generation


def _require_same_without_code(folder: Path, about: Mapping[str, Any]) -> None:
    """A folder has no code, so whoever loads a subclass of the library's model gets the library's."""
    own = about["classes"][0]
    stock = stock_class(about)
    if own.startswith("transformers.models."):
        return
    if stock is None:
        log.warning(f"The folder has no code, so load it with {own}.")
        return
    try:
        ours = _outputs(folder, own)
    except (ImportError, AttributeError, TypeError, ValueError) as error:  # as for a class in a script
        log.debug(f"{own} cannot be tried: {error}")
        same = not about.get("own_forward")
    else:
        same = is_close(_outputs(folder, stock), ours)
    if not same:
        raise InputError(
            f"{own} has a computation of its own, and a folder would load as {stock.partition(':')[2]}, "
            f"which is another model. {ONE_FILE}"
        )


def _outputs(folder: Path, kind: str) -> torch.Tensor:
    model = pkgutil.resolve_name(kind).from_pretrained(folder, use_kernels=False)
    with torch.no_grad():
        output = model(torch.tensor([[0, 2, 1, 2]]))
    return output if isinstance(output, torch.Tensor) else output[0]


@contextmanager
def _appearing(target: Path, source: Path) -> Iterator[Path]:
    with files.appearing(target, source) as folder:
        disk.make_folder(folder)
        yield folder
        mode = folder.stat().st_mode & 0o666
        for path in filter(Path.is_file, folder.rglob("*")):
            path.chmod(mode)  # safetensors leaves a file that only its owner may read
