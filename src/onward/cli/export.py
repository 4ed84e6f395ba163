"""`onward export`."""

import logging
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from onward.errors import InputError, abridge
from onward.results.checkpoint_source import CheckpointSource
from onward.run import disk, files

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx", ".npz", ".h5", ".pkl", ".safetensor")


def run(arguments: Namespace) -> int:
    target = Path(arguments.out).expanduser()
    one_file = target.suffix.lower() == ".safetensors"
    if target.suffix.lower() in _OTHER_FORMATS or (one_file and target.is_dir()):
        raise InputError(
            f"{target} cannot be the export. Name a file like model.safetensors, or a new folder."
        )
    if one_file and arguments.adapter:
        raise InputError(f"--adapter writes peft's folder, and {target} is a file. Name a new folder.")
    if arguments.adapter and arguments.dtype:
        raise InputError("--adapter writes the adapter as it was trained. Leave out --dtype.")
    if (target.resolve().parent / "manifest.json").exists():
        raise InputError(f"{target} is inside a checkpoint, which must not change. Name a place elsewhere.")
    source = CheckpointSource.open(arguments.run, arguments.checkpoint)
    checkpoint = source.checkpoint
    if not one_file:
        _require_free(target, source)
    from onward.checkpoint.reader import CheckpointReader

    with closing(CheckpointReader(checkpoint)) as reader:
        if arguments.ema and not reader.has_average():
            raise InputError(f"{source} has no averaged weights. Leave out --ema, or train with hooks=[ema].")
    if one_file:
        _write_file(source, target, scored=arguments.ema is not False, dtype=arguments.dtype)
        return 0
    from onward.results import export

    written = export.export(
        source,
        target.resolve(),
        adapter=arguments.adapter,
        scored=arguments.ema is not False,
        dtype=arguments.dtype,
    )
    log.info(f"Wrote {written} from step {checkpoint.step} of {source} to {target}.")
    return 0


def _require_free(target: Path, source: CheckpointSource) -> None:
    place = target.resolve()
    kept = source.run.checkpoints.path if source.run else source.checkpoint.path
    if place.is_relative_to(kept.resolve()):
        raise InputError(
            f"{target} is among the checkpoints, which must not change. Name a folder elsewhere."
        )
    if os.path.isfile(place):
        raise InputError(f"{target} is a file. Name a new or empty folder, or a file like model.safetensors.")
    if names := sorted(disk.names(place)):
        raise InputError(f"{target} holds other files ({abridge(names, 3)}). Name a new or empty folder.")


def _write_file(source: CheckpointSource, target: Path, *, scored: bool, dtype: str | None) -> None:
    from onward.checkpoint import tensor_files
    from onward.checkpoint.reader import CheckpointReader, data_seed_of, tokenizer_of
    from onward.results.export_model import rounded

    checkpoint = source.checkpoint
    with closing(CheckpointReader(checkpoint)) as reader:
        tensors = tensor_files.storable(reader.scored_weights() if scored else reader.weights())
    if dtype is not None:
        tensors = {name: rounded(name, each, dtype) for name, each in tensors.items()}
    about = {"tokenizer": tokenizer_of(checkpoint), "data_seed": data_seed_of(checkpoint)}
    metadata = {key: str(value) for key, value in about.items() if value is not None}
    with files.appearing(target, checkpoint.path) as temporary:
        tensor_files.write(temporary, tensors, metadata)
    log.info(f"Wrote {len(tensors)} tensors from step {checkpoint.step} of {source} to {target}.")
