"""Writes the folder of `onward export RUN DIR`, which appears whole or not at all."""

import json
import logging
import os
import pkgutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint import huggingface, layout
from onward.checkpoint.reader import CheckpointReader, tokenizer_of
from onward.config import fields, resolvers
from onward.config.schema import Settings, settings_in
from onward.errors import InputError, abridge
from onward.recipes import tokenizers
from onward.recipes.checks import hf_extra
from onward.results import loading
from onward.results.checkpoint_source import CheckpointSource
from onward.results.export_model import ONE_FILE, SavedModel
from onward.results.imports import Code
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint
from onward.tokenizer_json import dumps, same_vocabulary
from onward.train import from_config

log = logging.getLogger(__name__)

# Settings of a generation config that change even a greedy text.
_STEERING = (
    *(
        "repetition_penalty",
        "encoder_repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
    ),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "stop_strings"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id", "guidance_scale"),
    *("num_beams", "length_penalty", "early_stopping", "exponential_decay_length_penalty", "penalty_alpha"),
)


def export(run: CheckpointSource, target: Path, *, adapter: bool, scored: bool, dtype: str | None) -> str:
    """Returns what was written, in words. `target` is absolute, and is not there yet or is empty."""
    run.enter()
    checkpoint = run.checkpoint
    config = disk.read_yaml(checkpoint.path / "config.yaml")
    with closing(CheckpointReader(checkpoint)) as reader, Code(run.folders(required=False)).active():
        about = _description(run, config)
        if adapter and not about["adapters"]:
            raise InputError(
                f"{run} has no adapter, since it trained the model's own weights. Leave out --adapter."
            )
        hf_extra("transformers").logging.disable_progress_bar()
        state = reader.scored_weights() if scored else reader.weights()
        saved = SavedModel(about, state, reader.state("model", "ties"))
        weights = "averaged weights" if scored and reader.has_average() else "weights"
    # The launch directory may have moved, and the base with it.
    name = about["given_name"]
    name = (
        os.path.abspath(name) if os.path.exists(name) and not os.path.exists(about["name"]) else about["name"]
    )
    with _appearing(target, checkpoint.path) as folder:
        stops = _write_tokenizer(folder, checkpoint, config, name)
        tokenizer = loading.saved_tokenizer(checkpoint)
        _replace_foreign_ids(saved, tokenizer)
        if adapter:
            _write_adapter(folder, saved, name)
            _write_generation(folder, saved, stops, tokenizer)
            return f"the adapter's {weights}, for the base {name},"
        dtype = dtype or saved.exact_dtype()
        _write_model(folder, saved, dtype)
        _write_generation(folder, saved, stops, tokenizer)
        with Code(run.folders(required=False)).active():
            _require_same_without_code(folder, about)
        return f"the {weights} in {dtype}{', with the adapter merged,' * bool(about['adapters'])}"


def _description(run: CheckpointSource, config: dict[str, Any]) -> dict[str, Any]:
    checkpoint = run.checkpoint
    text = None
    if layout.HUGGINGFACE in checkpoint.files:
        text = disk.read_bytes(checkpoint.path / layout.HUGGINGFACE).decode()
    elif "model" in config:  # release 1 kept no description
        config = resolvers.resolve(config)
        info = loading.data_info(checkpoint)
        seed = fields.fill(Settings, settings_in(config)).seed
        text = huggingface.describe(from_config.build_model(config, seed, info))
    if text is None:
        raise InputError(f"A folder is for one Hugging Face model, and {run} does not record one. {ONE_FILE}")
    return dict(json.loads(text))


def _write_tokenizer(folder: Path, checkpoint: Checkpoint, config: dict[str, Any], base: str) -> list[int]:
    """Returns the ids at which the run's own generation stops."""
    text = tokenizer_of(checkpoint)
    saved = loading.saved_tokenizer(checkpoint)
    if text is not None and not hasattr(saved, "save_pretrained"):
        log.warning("The run's tokenizer is not one of Hugging Face's, so the folder has none.")
        return []
    chosen = saved
    if not getattr(
        saved, "files", None
    ):  # release 1 kept the vocabulary alone, and some data has no tokenizer
        named = config["data"].get("tokenizer") if isinstance(config.get("data"), Mapping) else None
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
    return (
        found if len(found) > len(found.all_special_ids) else None
    )  # else made up for a folder that has none


def _replace_foreign_ids(saved: SavedModel, tokenizer: Any) -> None:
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


def _write_model(folder: Path, saved: SavedModel, dtype: str) -> None:
    model = saved.merged(dtype)
    model.save_pretrained(folder)
    model.config.dtype = getattr(torch, dtype)  # the library takes that of the first weight
    model.config.save_pretrained(folder)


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
    ends = generation.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if set(stops) - set(ends):
        generation["eos_token_id"] = list(dict.fromkeys([*stops, *ends]))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")


def _require_same_without_code(folder: Path, about: Mapping[str, Any]) -> None:
    """A folder has no code, so whoever loads a subclass of the library's model gets the library's."""
    own, *_ = classes = about["classes"]
    stock = next((each for each in classes if each.startswith("transformers.models.")), "")
    if own == stock:
        return
    if not stock or stock.endswith("PreTrainedModel"):
        log.warning(f"The folder has no code, so load it with {own}.")
        return
    try:
        ours = _outputs(folder, own)
    except (ImportError, AttributeError, TypeError, ValueError) as error:  # as for a class in a script
        log.debug(f"{own} cannot be tried: {error}")
        same = not about.get("own_forward")
    else:
        same = _close(_outputs(folder, stock), ours)
    if not same:
        raise InputError(
            f"{own} has a computation of its own, and a folder would load as {stock.partition(':')[2]}, "
            f"which is another model. {ONE_FILE}"
        )


def _outputs(folder: Path, kind: str) -> torch.Tensor:
    model = pkgutil.resolve_name(kind).from_pretrained(folder)
    with torch.no_grad():
        output = model(torch.tensor([[0, 2, 1, 2]]))
    return output if isinstance(output, torch.Tensor) else output[0]


def _write_adapter(folder: Path, saved: SavedModel, base: str) -> None:
    if not base or os.path.isfile(base):  # a config.json
        raise InputError(
            "The base was not loaded from a name or a folder, so nobody has it. Leave out --adapter."
        )
    for name in saved.about["adapters"]:
        saved.model.peft_config[name] = saved.adapter_config(name)
        saved.model.peft_config[name].base_model_name_or_path = base
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a base that cannot be found, which the check below reports
        saved.model.save_pretrained(str(folder))
        changed = _unlike_the_run(folder, saved, base)
    if changed:
        raise InputError(
            f"The run's {abridge(changed, 3)} is not what {base} has, so the adapter alone would be another "
            "model. Leave out --adapter."
        )


def _unlike_the_run(folder: Path, saved: SavedModel, name: str) -> list[str]:
    """The weights that differ once the adapter is put on its base: a hook or `init.path` may have changed any."""
    try:
        base = type(saved.base).from_pretrained(name, dtype=saved.held_dtype)
    except (OSError, ValueError) as error:
        if os.path.exists(name):
            raise InputError(f"{name} has no weights to put an adapter on. Leave out --adapter.") from None
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The adapter cannot be checked against its base, {name}: {cause.rstrip('.')}. "
            "Export where the base can be loaded, or leave out --adapter."
        ) from None
    size = getattr(saved.base.config.get_text_config(), "vocab_size", None)
    if getattr(base.config.get_text_config(), "vocab_size", None) != size:
        base.resize_token_embeddings(size, mean_resizing=False)
        log.warning(f"The adapter loads only after resize_token_embeddings({size}) on its base.")
    active = saved.about["active"][0]
    place = folder if active == "default" else folder / active  # as peft lays them out
    loaded = hf_extra("peft").PeftModel.from_pretrained(base, str(place), active, torch_device="cpu")
    theirs = dict(loaded.named_parameters())
    ours = dict(saved.model.named_parameters(remove_duplicate=False))
    return [
        key.removeprefix("base_model.model.")
        for key, weight in theirs.items()
        if key in ours and not _close(weight.detach(), ours[key])
    ]


def _close(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    """Not exact, since an adapter such as PiSSA computes its base again when it is loaded."""
    ours = ours.detach().to(theirs.dtype)
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, 1e-4, 1e-6, equal_nan=True)


@contextmanager
def _appearing(target: Path, source: Path) -> Iterator[Path]:
    with files.appearing(target, source) as folder:
        disk.make_folder(folder)
        yield folder
        mode = folder.stat().st_mode & 0o666
        for path in filter(Path.is_file, folder.rglob("*")):
            path.chmod(mode)  # safetensors leaves a file that only its owner may read
