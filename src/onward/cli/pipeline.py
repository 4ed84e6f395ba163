"""`onward pipeline`."""

from argparse import Namespace
from functools import cache
from typing import NoReturn

from onward import signals
from onward.cli import results, training
from onward.cli.arguments import parser_of
from onward.config.composing import Composer
from onward.errors import InputError
from onward.launch import pipeline_launch
from onward.launch.stages import StageComposer

_PRINTING = ("help", "hydra_help", "cfg", "info", "resolve", "package", "shell_completion")


def pipeline(arguments: Namespace) -> int:
    made = pipeline_launch.make(composer_of(arguments.name, arguments.overrides))
    if made is None:
        return 128 + signals.pending() if signals.pending() else 0
    return training.carry_on(made)


def composer_of(name: str, overrides: list[str]) -> StageComposer:
    composers = cache(Composer)  # the stages share what has been composed

    def parse(kind: str, words: list[str]) -> Namespace:
        if kind != "train":
            return _parse_program(kind, words)
        flags, composer = training.read_flags(words, composers)
        if printing := [name.replace("_", "-") for name in _PRINTING if getattr(flags, name, None)]:
            raise InputError(f"--{printing[0]} prints, and trains nothing. Leave it out.")
        flags.composer = composer
        return flags

    return StageComposer(name, overrides, parse)


def _parse_program(kind: str, words: list[str]) -> Namespace:
    def refuse(message: str) -> NoReturn:
        raise InputError(f"{message}. See `onward {kind} --help`.")

    if {"-h", "--help"} & set(words):
        refuse("--help prints, and does nothing else")
    parser = parser_of(kind)
    parser.error = refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(words)
    if kind == "export":
        results.check_export(flags)
    return flags
