"""The commands that launch a job: `onward train`, `resume`, `drill` and `doctor`, and Hydra's flags."""

import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NoReturn

from onward.cli.status import show_pipeline, show_sweep
from onward.config import hydra_adapter, yaml_files
from onward.config.composing import Composer
from onward.errors import InputError
from onward.job import execution
from onward.launch import handover, hydra_sweepers, pipelines, wanted
from onward.launch.launching import Launched, launch
from onward.run.directory import Run, make_importable
from onward.run.pipeline import Pipeline
from onward.search.sweep import Sweep, SweepSpec

log = logging.getLogger(__name__)


def train(arguments: Namespace) -> int:
    flags, composer = read_flags(arguments.argv)
    if _answer_flags(flags, composer):
        return 0
    if flags.config_name is None and os.path.exists("conf/config.yaml"):
        log.info(
            "conf/config.yaml is not read. Presets go in conf/experiment/, and are chosen with experiment=NAME."
        )
    hydra, is_sweep = wanted.read_hydra(composer, flags.overrides, flags.multirun)
    if is_sweep:
        code, folder = _sweep(composer, hydra, flags.overrides)
        show_sweep(folder)
    else:
        code, _ = launch(wanted.train(composer.compose(composer.parse(flags.overrides))))
    return execution.finish_process(code)


def _sweep(composer: Composer, hydra: Any, typed: list[str]) -> Launched:
    name = hydra.sweeper._target_
    is_grid = wanted.is_grid(hydra)
    overrides = [*wanted.listed_overrides(hydra), *typed] if is_grid else typed
    if is_grid and not hydra.callbacks:  # Hydra would compose every run twice, at a tenth of a second each
        return launch(wanted.sweep(composer, overrides))
    if is_grid:  # refuses one that is too large, which Hydra would list whole
        composer.reader.grid(overrides)
    spec = SweepSpec(overrides, sweeper=None if is_grid else name.rpartition(".")[2])
    return hydra_sweepers.launch(composer, composer.parse(typed, sweeping=True), spec)


def resume(arguments: Namespace) -> int:
    sweep = Sweep(Run(arguments.path).path)
    staged = Pipeline.around(sweep.path) if arguments.fork is None else None
    if staged:
        with staged[0].editing() as contents:
            pipelines.follow_move(staged[0], contents)
    if arguments.fork is not None:
        source = Run.open(arguments.path)
        request = wanted.fork(source, arguments.checkpoint, Run(arguments.fork).path, arguments.overrides)
    elif arguments.checkpoint is not None:
        raise InputError(
            "Going back to a checkpoint would discard what follows it. Add --fork DIR to branch."
        )
    elif Pipeline(sweep.path).exists():
        return carry_on(Pipeline(sweep.path), None, arguments.overrides)
    elif staged and (
        staged[1].is_program or not (arguments.overrides or sweep.path.parent != staged[0].path)
    ):
        pipelines.admit(staged[0], staged[1].name)
        return carry_on(staged[0], staged[1].name, arguments.overrides)
    elif sweep.exists():
        request = wanted.resume_sweep(sweep, arguments.overrides)
    else:
        request = wanted.resume(Run.open(arguments.path), arguments.overrides)
    if staged:
        changing = bool(arguments.overrides) or Run(sweep.path).read().status != "finished"
        pipelines.admit(staged[0], staged[1].name, changing=changing)
    code, folder = launch(request)
    if staged and folder and staged[0].is_finished(staged[1]):
        handover.hand_over(folder)
        if not all(map(staged[0].is_finished, staged[0].read().stages.values())):
            log.info(f"`onward resume {shlex.quote(str(staged[0]))}` carries on with the other stages.")
    if request.sweep and folder:
        show_sweep(folder)
        code = code or int(Sweep(folder).spec().was_cut_short())
    return execution.finish_process(code)


def carry_on(pipeline: Pipeline, only: str | None = None, overrides: list[str] | None = None) -> int:
    """Start or resume a pipeline, and show its results."""
    code = pipelines.start(pipeline, only, overrides)
    show_pipeline(pipeline)
    return execution.finish_process(code)


def drill(arguments: Namespace) -> int:
    from onward.diagnose import drill

    config, typed = _one_job(arguments.argv, "A drill tries one job.")
    return drill.drill(config, typed_duration="duration" in typed)


def doctor(arguments: Namespace) -> int:
    from onward.diagnose.doctor import runner

    return runner.doctor(_one_job(arguments.argv, "The doctor checks one job's settings.")[0])


def _one_job(argv: list[str], reason: str) -> tuple[dict[str, Any], list[str]]:
    """Its config, and the keys that were typed."""
    flags, composer = read_flags(argv)
    if flags.multirun:
        raise InputError(f"{reason} Leave out -m, and give each key one value.")
    overrides = composer.parse(flags.overrides)
    return composer.compose(overrides).config, [each.key_or_group for each in overrides]


def read_flags(argv: list[str], composers: Callable[..., Composer] = Composer) -> tuple[Namespace, Composer]:
    """Hydra's own: those that say where configs are, and those that print instead of running."""

    def refuse(message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value; see `onward train --help`.")

    make_importable()  # for the plugins in ./hydra_plugins
    parser = hydra_adapter.flag_parser()
    parser.error = refuse  # type: ignore[method-assign]
    flags = parser.parse_intermixed_args(argv)
    if flags.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Use `onward resume RUN`.")
    folders = tuple(folder for folder in (flags.config_path, flags.config_dir) if folder)
    return flags, composers(folders, flags.config_name)


def _answer_flags(flags: Namespace, composer: Composer) -> bool:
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
