"""`onward doctor`."""

from argparse import Namespace

from onward.cli.hydra_flags import read_flags
from onward.diagnose.doctor.runner import doctor
from onward.errors import InputError


def run(arguments: Namespace) -> int:
    flags, composer = read_flags(arguments.words)
    if flags.multirun:
        raise InputError("The doctor checks one job's settings. Leave out -m, and give each key one value.")
    return doctor(composer.compose(composer.parse(flags.overrides)).config)
