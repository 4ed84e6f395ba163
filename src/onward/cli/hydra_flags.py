"""Hydra's own flags: those that say where configs are, print instead of running, or complete a line."""

import os
import sys
from argparse import Namespace
from typing import Any, NoReturn

from onward.config import hydra_adapter, yaml_files
from onward.config.composing import Composer
from onward.errors import InputError
from onward.run.directory import make_importable


def read_flags(argv: list[str]) -> tuple[Namespace, Composer]:
    def refuse(message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value; see `onward train --help`.")

    make_importable()  # for the plugins in ./hydra_plugins
    parser = hydra_adapter.flag_parser()
    parser.error = refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(argv)
    if flags.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Use `onward resume RUN`.")
    folders = [folder for folder in (flags.config_path, flags.config_dir) if folder]
    return flags, Composer(folders, flags.config_name)


def answer_flags(flags: Namespace, composer: Composer) -> bool:
    """True if a flag asked for something to be printed, and it has been."""
    if not (flags.hydra_help or flags.cfg or flags.info):
        if flags.resolve or flags.package:
            raise InputError("--resolve and --package change what is printed. Add --cfg job.")
        return False
    overrides = composer.parse(flags.overrides)
    composer.base(overrides)  # for its messages, which are plainer than Hydra's
    if flags.cfg == "job" and not (flags.hydra_help or flags.info):
        config = composer.compose(overrides).config if flags.resolve else composer.unresolved(overrides)
        _print_package(config, flags.package)
    else:
        composer.hydra.show(flags, [composer.for_hydra(each) for each in overrides])
    return True


def _print_package(node: Any, package: str | None) -> None:
    for name in package.split(".") if package and package != "_global_" else ():
        if not isinstance(node, dict) or name not in node:
            raise InputError(f"The config has no {package}. Leave out --package to see what it has.")
        node = node[name]
    sys.stdout.write(yaml_files.dump(node))


def complete(request: str, before: list[str], word: str = "") -> None:
    """Answer a `request` of `-sc`, for the `word` that is being typed after the arguments `before`."""
    flags, composer = read_flags(before)
    # Only the choices of files change which keys there are, and Hydra would refuse a key without its +.
    chosen = [each for each in composer.parse(flags.overrides, sweeping=True) if not each.is_sweep_override()]
    lines = [composer.for_hydra(each) for each in chosen if composer.is_for_hydra(each)]
    composer.base(chosen)
    os.environ["COMP_LINE"] = " ".join(["onward", *lines, word])
    sys.argv[0] = "onward"  # the command that Hydra's shell code completes
    flags.shell_completion = True
    composer.hydra.show(flags, [request])
