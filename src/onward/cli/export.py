"""`onward export`."""

import logging
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from onward.errors import InputError
from onward.runs import files
from onward.runs.directory import Run

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> int:
    source = Run.open(arguments.run)
    target = Path(arguments.out).expanduser()
    if target.suffix.lower() != ".safetensors" or target.is_dir():
        raise InputError(f"{target} cannot be the export, which is one file. Name it like model.safetensors.")
    if (target.resolve().parent / "manifest.json").exists():
        raise InputError(f"{target} is inside a checkpoint, which must not change. Name a file elsewhere.")
    checkpoint = source.checkpoints.choose(arguments.checkpoint or "latest")
    from onward.engine.checkpoint import tensor_files
    from onward.engine.checkpoint.reader import CheckpointReader, tokenizer_of

    with closing(CheckpointReader(checkpoint)) as reader:
        has_average = reader.has_average()
        if arguments.ema and not has_average:
            raise InputError(f"{source} has no averaged weights. Leave out --ema, or train with hooks=[ema].")
        tensors = tensor_files.storable(reader.scored_weights() if arguments.ema else reader.weights())
    tokenizer = tokenizer_of(checkpoint)
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            tensor_files.write(temporary, tensors, {"tokenizer": tokenizer} if tokenizer else {})
            files.sync(temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Name another place.") from None
    log.info(f"Wrote {len(tensors)} tensors from step {checkpoint.step} to {target}.")
    if has_average and not arguments.ema:
        log.warning(
            "These are the trained weights. The run's scores are those of the averaged ones: add --ema."
        )
    return 0
