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
    source = Run.open(arguments.run)
    execution.require_buildable(source)
    checkpoint = source.checkpoints.choose(arguments.checkpoint or "latest")
    if "tokenizer.json" not in checkpoint.files:
        raise InputError(f"{source} has no tokenizer, so it cannot write text. Name a language-model run.")
    execution.enter(source)
    import torch

    from onward.engine.checkpoint.reader import CheckpointReader, tokenizer_of
    from onward.engine.core.device import Device
    from onward.engine.model.state import load_weights
    from onward.job import building
    from onward.recipes import generation, tokenizers

    config = resolvers.resolve(disk.read_yaml(checkpoint.path / "config.yaml"))
    settings = fields.fill(Settings, settings_in(config))
    tokenizer = tokenizers.from_json(tokenizer_of(checkpoint) or "")
    with closing(CheckpointReader(checkpoint)) as reader:
        info = {**reader.state("info"), "tokenizer": tokenizer}
        model = building.build_model(config, settings.seed, info)
        problems = load_weights(model, reader.scored_weights()).problems()
    if problems:
        raise InputError(f"The checkpoint does not fit the model ({problems}). Use the code that trained it.")
    device = Device(replace(settings, device="auto", precision="auto"))
    device.seed(arguments.seed % 2**63)
    with torch.no_grad():
        text = generation.generate(
            model.to(device.torch).eval(),
            tokenizer,
            arguments.prompt,
            tokens=arguments.tokens,
            temperature=arguments.temperature,
            top_k=arguments.top_k,
            context=info.get("context"),
        )
    print(terminal.printable(text))
    return 0
