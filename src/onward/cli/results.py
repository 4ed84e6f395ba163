"""The commands that use a run's result: `onward eval`, `predict`, `sample` and `export`."""

import json
import logging
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from onward import terminal
from onward.errors import InputError, abridge
from onward.job import execution
from onward.launch import checks
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run import disk, files

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx", ".npz", ".h5", ".pkl", ".safetensor")


def _open(arguments: Namespace) -> CheckpointSource:
    return CheckpointSource.open(
        arguments.run, arguments.checkpoint, current_code=arguments.code == "current"
    )


def evaluate(arguments: Namespace) -> int:
    out = arguments.out and Path(arguments.out).expanduser().absolute()
    with redirect_stdout(sys.stderr):
        trained = _open(arguments)
        config = trained.changed_config(arguments.overrides)
        checks.settings_of(config)
        with trained.results(config, keys_of(arguments.overrides), arguments.split) as results:
            metrics = results.evaluate(arguments.split)
    assert metrics is not None  # this command does not catch signals
    step = trained.checkpoint.step
    if out:
        files.write_atomically(out, files.to_json({"step": step, **metrics}))
    if arguments.json:
        print(json.dumps(files.strict({"step": step, **metrics})))
    else:
        print(f"{trained} at step {step}")
        print("\n".join(f"  {name}  {value:.6g}" for name, value in metrics.items()))
    return 0


def predict(arguments: Namespace) -> int:
    from onward.launch import predicting

    what = arguments.split or "", arguments.checkpoint, arguments.code, arguments.overrides
    return execution.finish_process(predicting.predict(arguments.run, arguments.out, *what))


def sample(arguments: Namespace) -> int:
    if arguments.system is not None and arguments.chat is False:
        raise InputError("--system is a turn of a chat. Leave it out, or leave out --no-chat.")
    trained = _open(arguments)
    trained.require_buildable()
    checkpoint = trained.checkpoint
    if "tokenizer.json" not in checkpoint.files:
        raise InputError(f"{trained} has no tokenizer, so it cannot write text. Name a language-model run.")
    trained.enter()
    print(f"Sampling from step {checkpoint.step} of {trained}.", file=sys.stderr)
    with trained.code().active():
        text = _generate(trained, arguments)
    print(terminal.printable(text) if sys.stdout.isatty() else text)
    return 0


def _generate(trained: CheckpointSource, arguments: Namespace) -> str:
    from onward.backend.device import Device
    from onward.recipes import generation, tokenizers
    from onward.results.loading import SavedJob

    job = SavedJob(trained.checkpoint)
    if "class_names" in job.info:
        raise InputError(f"{trained} is a classifier, so it cannot write text. Use onward predict.")
    tokenizer = job.tokenizer or tokenizers.from_json(job.tokenizer_json or "")  # which refuses it
    prompter = generation.Prompter(tokenizer, arguments.system is not None or arguments.chat)
    turns = {"system": arguments.system, "user": arguments.prompt or "Hello!"}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    prompt = prompter(messages if prompter.chat else arguments.prompt)
    info = job.model_info
    device = Device(job.settings)
    model = job.load_for(device, arguments.ema)
    generation.require_fit(model, info.get("context"), len(prompt.ids), "The prompt", chat=prompter.chat)
    device.seed(arguments.seed % 2**63)
    options = {name: getattr(arguments, name) for name in ("tokens", "temperature", "top_k")}
    with device.kernels(), device.autocast(), generation.as_served(model):
        drawn = generation.complete(model, tokenizer, prompt, context=info.get("context"), **options)
    if drawn.finish_reason == "context":
        print("The text is cut short, since the model's context is full.", file=sys.stderr)
    elif drawn.finish_reason == "length" and getattr(tokenizer, "end", None) is not None:
        print(f"The text is cut short at --tokens {arguments.tokens}.", file=sys.stderr)
    return drawn.text if prompter.chat else str(arguments.prompt) + drawn.text


def check_export(arguments: Namespace) -> None:
    """What the words alone tell."""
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


def export(arguments: Namespace) -> int:
    check_export(arguments)
    target = Path(arguments.out).expanduser()
    one_file = target.suffix.lower() == ".safetensors"
    source = CheckpointSource.open(arguments.run, arguments.checkpoint)
    if not one_file:
        _require_free(target, source)
    from onward.results.export import write_file, write_folder

    if one_file:
        written = write_file(source, target, ema=arguments.ema, dtype=arguments.dtype)
    else:
        written = write_folder(
            source, target.resolve(), adapter=arguments.adapter, ema=arguments.ema, dtype=arguments.dtype
        )
    log.info(f"Wrote {written} from step {source.checkpoint.step} of {source} to {target}.")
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
