"""`onward drill`."""

from argparse import Namespace

from onward.cli.hydra_flags import read_flags
from onward.diagnose.drill.runner import drill
from onward.errors import InputError


def run(arguments: Namespace) -> int:
    flags, composer = read_flags(arguments.words)
    if flags.multirun:
        raise InputError("A drill tries one job. Leave out -m, and give each key one value.")
    overrides = composer.parse(flags.overrides)
    typed_duration = any(each.key_or_group == "duration" for each in overrides)
    return drill(composer.compose(overrides).config, typed_duration=typed_duration)
