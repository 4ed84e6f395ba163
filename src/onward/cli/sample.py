"""`onward sample`."""

import sys
from argparse import Namespace
from dataclasses import replace

from onward import terminal
from onward.config import fields, resolvers
from onward.config.schema import Settings, settings_in
from onward.errors import InputError
from onward.results.checkpoint_source import CheckpointSource
from onward.results.imports import Code


def run(arguments: Namespace) -> int:
    if arguments.system is not None and arguments.chat is False:
        raise InputError("--system is a turn of a chat. Leave it out, or leave out --no-chat.")
    trained = CheckpointSource.open(
        arguments.run, arguments.checkpoint, current_code=arguments.code == "current"
    )
    trained.require_buildable()
    checkpoint = trained.checkpoint
    if "tokenizer.json" not in checkpoint.files:
        raise InputError(f"{trained} has no tokenizer, so it cannot write text. Name a language-model run.")
    trained.enter()
    print(f"Sampling from step {checkpoint.step} of {trained}.", file=sys.stderr)
    with Code(trained.folders()).active():
        text = _generate(trained, arguments)
    print(terminal.printable(text) if sys.stdout.isatty() else text)
    return 0


def _generate(trained: CheckpointSource, arguments: Namespace) -> str:
    from onward.backend.device import Device
    from onward.recipes import generation, tokenizers
    from onward.results import loading

    checkpoint = trained.checkpoint
    settings = fields.fill(Settings, settings_in(resolvers.resolve(trained.config())))
    tokenizer = tokenizers.from_json(loading.saved_tokenizer_json(checkpoint) or "")
    prompter = generation.Prompter(tokenizer, arguments.system is not None or arguments.chat)
    turns = {"system": arguments.system, "user": arguments.prompt or "Hello!"}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    prompt = prompter(messages if prompter.chat else arguments.prompt)
    info = loading.data_info(checkpoint)
    model = loading.load_model(checkpoint, info)
    generation.require_fit(model, info.get("context"), len(prompt.ids), "The prompt", chat=prompter.chat)
    device = Device(replace(settings, device="auto", precision="auto"))
    device.seed(arguments.seed % 2**63)
    model.to(device.torch).eval()
    options = {name: getattr(arguments, name) for name in ("tokens", "temperature", "top_k")}
    drawn = generation.complete(model, tokenizer, prompt, context=info.get("context"), **options)
    if drawn.finish_reason == "context":
        print("The text is cut short, since the model's context is full.", file=sys.stderr)
    elif drawn.finish_reason == "length" and getattr(tokenizer, "end", None) is not None:
        print(f"The text is cut short at --tokens {arguments.tokens}.", file=sys.stderr)
    return drawn.text if prompter.chat else str(arguments.prompt) + drawn.text
