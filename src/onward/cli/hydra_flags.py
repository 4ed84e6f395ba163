"""Hydra's own flags: those that say where configs are, and those that print instead of running."""

import sys
from argparse import Namespace
from typing import NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.types import Override

from onward.errors import InputError
from onward.job import execution
from onward.job.composing import Composer
from onward.settings import yaml_files


def read_flags(words: list[str]) -> tuple[Namespace, Composer]:
    def refuse(message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value; see `onward train --help`.")

    execution.make_importable()  # for the plugins in ./hydra_plugins
    parser = get_args_parser()
    parser.error = refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(words)
    if flags.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Use `onward resume RUN`.")
    return flags, Composer(
        [folder for folder in (flags.config_path, flags.config_dir) if folder], flags.config_name
    )


def answer_flags(flags: Namespace, composer: Composer) -> bool:
    """True if a flag asked for something to be printed, and it has been."""
    hydra, name = composer.hydra, composer.primary
    if flags.shell_completion:
        hydra.shell_completion(name, flags.overrides)
        return True
    if not (flags.hydra_help or flags.cfg or flags.info):
        if flags.resolve or flags.package:
            raise InputError("--resolve and --package change what is printed. Add --cfg job.")
        return False
    overrides = composer.parse(flags.overrides)
    composer.base(overrides)
    lines = [composer.for_hydra(each) for each in overrides]
    if flags.hydra_help:
        hydra.hydra_help(name, get_args_parser(), flags)
    elif flags.info:
        hydra.show_info(flags.info, name, lines)
    elif flags.cfg == "job":
        _print_job(flags, composer, overrides)
    else:
        hydra.show_cfg(name, lines, flags.cfg, flags.package, flags.resolve)
    return True


def _print_job(flags: Namespace, composer: Composer, overrides: list[Override]) -> None:
    node = composer.compose(overrides).config if flags.resolve else composer.unresolved(overrides)
    for name in flags.package.split(".") if flags.package not in (None, "_global_") else ():
        if not isinstance(node, dict) or name not in node:
            raise InputError(f"The config has no {flags.package}. Leave out --package to see what it has.")
        node = node[name]
    sys.stdout.write(yaml_files.dump(node))
