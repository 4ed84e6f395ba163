"""`onward sample`."""

from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from onward import terminal
from onward.errors import InputError
from onward.job import execution
from onward.runs import disk
from onward.runs.directory import Run
from onward.settings import fields, resolvers
from onward.settings.schema import Settings, settings_in


def run(arguments: Namespace) -> int:
    if arguments.system is not None and arguments.chat is False:
        raise InputError("--system is a turn of a chat. Leave it out, or leave out --no-chat.")
    source = Run.open(arguments.run)
    execution.require_buildable(source)
    checkpoint = source.checkpoints.choose(arguments.checkpoint or "latest")
    if "tokenizer.json" not in checkpoint.files:
        raise InputError(f"{source} has no tokenizer, so it cannot write text. Name a language-model run.")
    execution.enter(source)

    from onward.engine.checkpoint.reader import CheckpointReader, tokenizer_of
    from onward.engine.core.device import Device
    from onward.engine.model.state import load_weights
    from onward.job import building
    from onward.recipes import generation, tokenizers

    config = resolvers.resolve(disk.read_yaml(checkpoint.path / "config.yaml"))
    settings = fields.fill(Settings, settings_in(config))
    tokenizer = tokenizers.from_json(tokenizer_of(checkpoint) or "")
    chat = arguments.chat
    if chat is None:
        chat = arguments.system is not None or generation.is_chat(tokenizer)
    with closing(CheckpointReader(checkpoint)) as reader:
        info = {**reader.state("info"), "tokenizer": tokenizer}
        model = building.build_model(config, settings.seed, info)
        problems = load_weights(model, reader.scored_weights()).problems()
    if problems:
        raise InputError(f"The checkpoint does not fit the model ({problems}). Use the code that trained it.")
    device = Device(replace(settings, device="auto", precision="auto"))
    device.seed(arguments.seed % 2**63)
    model.to(device.torch).eval()
    options = {name: getattr(arguments, name) for name in ("tokens", "temperature", "top_k")}
    if chat:
        turns = {"system": arguments.system, "user": arguments.prompt or "Hello!"}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        text = generation.reply(model, tokenizer, messages, context=info.get("context"), **options)
    else:
        text = generation.generate(model, tokenizer, arguments.prompt, context=info.get("context"), **options)
    print(terminal.printable(text))
    return 0
