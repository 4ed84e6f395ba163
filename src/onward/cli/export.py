"""`onward export`."""

import logging
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from onward.errors import InputError, abridge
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
    import torch

    from onward.engine.checkpoint import tensor_files
    from onward.engine.checkpoint.reader import CheckpointReader, tokenizer_of

    with closing(CheckpointReader(checkpoint)) as reader:
        weights = dict(reader.weights())
        averaged = reader.state("eval_weights") if arguments.ema else {}
        ties = reader.state("model", "ties")
    if arguments.ema:
        if not averaged:
            raise InputError(f"{source} has no averaged weights. Leave out --ema, or train with hooks=[ema].")
        for names in ties:  # an average may be listed under one name of a tied weight
            averaged.update({name: averaged[twin] for twin in names if twin in averaged for name in names})
        weights.update({key: value.to(weights[key].dtype) for key, value in averaged.items()})
    tensors = {key: value for key, value in weights.items() if isinstance(value, torch.Tensor)}
    if len(tensors) < len(weights):
        log.warning(f"Left out, since they are not tensors: {abridge(weights.keys() - tensors.keys())}.")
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
    return 0
