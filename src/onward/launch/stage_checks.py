"""Refuses a stage before anything is made. Only what needs the output of an earlier stage is left to its job."""

import glob
import os
import re
import shutil
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import permutations
from pathlib import Path
from typing import Any

from onward.backend import load_torch
from onward.config import resolvers, secrets, targets, trees
from onward.errors import InputError, abridge
from onward.launch import launcher, launching
from onward.launch.stages import WantedStage
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run import changes, disk, predictions
from onward.run.directory import Run

_DATA_PATH = re.compile(r"data\.(.+\.)?((train|val|test)_)?path(\[\d+\])?")
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w*")
# Where a recipe takes a name on the Hub too, which never starts or ends like this.
_NAMED = ("model.name", "data.tokenizer", "data.template")
_LOCAL = re.compile(r"[./~].*|.*\.(json|jinja)|.*/.*/.*")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z)?sh|Rscript|julia|perl")
_BEFORE_SCRIPT = re.compile(r"env|\w+=.*|-[BOeux]+")
_SCRIPT = re.compile(r"[^-].*\.(py|sh|R|jl|pl)")


def check(each: WantedStage, *, is_new: bool) -> None:
    """Unless it `is_new`, what it writes may be there from an earlier try."""
    if each.planned:
        for run in each.planned.runs:
            _check_sources(each, run.composed.config)
        launching.check(each.planned, is_awaited=lambda value: _is_awaited(each, value))
    else:
        _check_command(each, is_new)
    asked = [run.settings for run in each.planned.runs] if each.planned else [each.settings]
    for settings in {repr(one.launcher): one for one in asked}.values():
        if try_out := getattr(launcher.choose(settings, sweep=True), "try_out", None):
            try_out(settings)


def _check_command(each: WantedStage, is_new: bool) -> None:
    stage = each.stage
    changes.check_secrets(stage.config, None)
    if secrets.find(" ".join(stage.arguments)):
        cure = "have the program read it" if stage.kind == "run" else "write ${oc.env:NAME} in its place"
        raise InputError(
            f"its words hold a password or token, which would be stored. Export it as a variable, and {cure}."
        )
    launcher.check([each.settings], sweep=True)
    if stage.kind == "run":
        _check_program(each)
        return
    _require_trained(each, each.flags.run, each.flags.run, each.flags.checkpoint)
    if is_new and each.flags.out:
        _check_output(each, Run(each.flags.out).path)
    if stage.kind == "export":
        _check_export(each)
    if each.config:
        _check_scoring(each, each.config)


def _is_awaited(each: WantedStage, value: object) -> bool:
    """Whether `value` names what this stage or an earlier one may make."""
    if not isinstance(value, str) or not value:
        return False
    if any(str(other.folder) in value for other in (each, *each.ancestors.values())):
        return True
    path = Run(value).path
    return not os.path.exists(path) and not {path, *path.parents}.isdisjoint(each.earlier_outputs)


def _require_made(each: WantedStage, label: str, value: str, *, may_write: bool = False) -> None:
    """Of all but a `run` stage it is known what its folder will hold.

    A path that a program `may_write` is refused only where it looks like a slip for one of those.
    """
    path = Run(value).path
    for name, other in each.ancestors.items():
        if other.stage.kind == "run" or other.folder not in path.parents:
            continue
        inside = str(path.relative_to(other.folder))
        if other.runs:
            first = inside.partition("/")[0]
            if other.runs.sweep and re.fullmatch(r"run_\d+", first) and first not in other.runs.configs:
                raise InputError(f"{label} is no run of {name}. Choose from {abridge(other.runs.configs)}.")
            continue
        made = [
            str(out.relative_to(other.folder)) for out in each.earlier_outputs if other.folder in out.parents
        ]
        made += ["scores.json"] * (other.stage.kind == "eval")
        is_made = any(
            f"{a}/".startswith(f"{b}/") for out in [*made, "logs"] for a, b in permutations((inside, out))
        )
        if not (is_made or glob.has_magic(inside)) and (
            not may_write or get_close_matches(inside, made, cutoff=0.85)
        ):
            raise InputError(
                f"{label} is not made by {name}, which writes {abridge(made) or 'only a log'} there. Correct the name."
            )


def _require_trained(each: WantedStage, label: str, value: str, checkpoint: object) -> None:
    if checkpoint is not None and not re.fullmatch(r"best|latest|(step_)?\d+", str(checkpoint)):
        raise InputError(f"there will be no checkpoint {checkpoint}. Choose latest, best or a step.")
    path = Run(value).path
    for name, other in {**each.ancestors, each.stage.name: each}.items():
        if path == other.folder and (other is each or other.stage.kind not in ("train", "run")):
            raise InputError(
                f"{label} is the folder of {name}, which holds no run by then. Name a train stage."
            )
        # A hook may write a file of weights there, and so may another stage.
        if other.runs and other.folder in path.parents and not (path.suffix or path in each.earlier_outputs):
            known = r"run_\d+|run_\d+/checkpoints/.+" if other.runs.sweep else "checkpoints/.+"
            if not re.fullmatch(known, str(path.relative_to(other.folder))):
                raise InputError(
                    f"{label} is no run or checkpoint of {name}. ${{stage:{name}}} alone stands for its result."
                )
    _require_made(each, label, value)
    if not (_is_awaited(each, value) or path.exists()):
        raise _missing(label)


def _missing(label: str) -> InputError:
    return InputError(
        f"{label} does not exist, and no earlier stage makes it. Check the path, "
        "or have a stage write it below its ${stage:NAME}."
    )


def _check_sources(each: WantedStage, stored: Mapping[str, Any]) -> None:
    """The files that a config reads, also where its data cannot be built yet."""
    from onward.recipes import files

    config = resolvers.resolve(stored)
    looks = each.settings.launcher.check_data  # else only the nodes may see the files
    path = config["init"]["path"]
    if each.runs and isinstance(path, str) and (looks or _is_awaited(each, path)):
        _require_trained(each, f"init.path={path}", path, config["init"]["checkpoint"])
    flat = trees.flatten({key: config.get(key) for key in ("data", "model")}, lists=True)
    texts = {key: value for key, value in flat.items() if value and isinstance(value, str)}
    awaited = {key for key, value in texts.items() if _is_awaited(each, value)}
    recipes = {
        key for key in ("data", "model") if trees.target_modules([{key: config.get(key)}]) == ["onward"]
    }
    # To the user's own code a `path` may be a name, or a file to fetch. So if that can be built, the build decides.
    is_built = each.runs is not None and "data" not in map(trees.section, awaited)
    for key, value in texts.items():
        _require_made(each, f"{key}={value}", value)
        is_recipe = trees.section(key) in recipes
        is_local = looks and is_recipe and key in _NAMED and _LOCAL.fullmatch(value) and "://" not in value
        is_own = is_recipe and _DATA_PATH.fullmatch(key) and Run(value).path.is_relative_to(each.folder)
        if is_own or (is_local and key not in awaited and not os.path.exists(Run(value).path)):
            raise _missing(f"{key}={value}")
        is_file = "://" not in value and (is_recipe or (_FILE_NAME.fullmatch(value) and not is_built))
        if (
            looks
            and is_file
            and _DATA_PATH.fullmatch(key)
            and key not in awaited
            and not os.path.exists(value)
        ):
            files.matches(key, value)


def _check_scoring(each: WantedStage, config: dict[str, Any]) -> None:
    """What it inherits was checked with its run, and is found by that run's code and launch directory."""
    from onward.train import from_config

    sections = set(map(trees.section, keys_of(each.flags.overrides)))
    _check_sources(each, {**config, **dict.fromkeys({"data", "model"} - sections)})
    load_torch(optimizers=False)
    resolved = resolvers.resolve(config)
    try:
        for key in sections & {"model", "data", "task", "hooks"}:
            from_config.check_node(resolved.get(key), key, complete=False)
    except InputError as error:
        raise InputError(secrets.redact(str(error), config)) from None
    if each.flags.split and each.flags.split.partition("/")[0] not in ("train", "val", "test"):
        raise InputError(f"there is no split {each.flags.split}. Choose from train, val and test.")


def _check_export(each: WantedStage) -> None:
    """Of Onward's own models, the classes are plain torch. What the user's code builds cannot be told."""
    path = Run(each.flags.run).path
    made = [one.runs for one in each.ancestors.values() if one.runs and path.is_relative_to(one.folder)]
    configs = [composed.config for runs in made for composed in runs.configs.values()]
    if not _is_awaited(each, each.flags.run):
        configs = [CheckpointSource.open(each.flags.run, each.flags.checkpoint).checkpoint.config()]
    models = [{"model": config.get("model")} for config in configs]
    if each.flags.out.lower().endswith(".safetensors") or trees.target_modules(models) != ["onward"]:
        return
    load_torch(optimizers=False)
    names = [trees.targets(model).get("model._target_") for model in models]
    if all(name and isinstance(targets.locate(name, "model"), type) for name in names):
        raise InputError(
            f"a folder is for a Hugging Face model, and {names[0]} is none. Name a file like model.safetensors."
        )


def _check_output(each: WantedStage, out: Path) -> None:
    if each.stage.kind == "predict":
        predictions.check(out)
    if out in (each.folder, each.folder / "logs", each.folder / "exit_code"):
        raise InputError(
            f"{out} is taken by its own log and record. Name a place in ${{stage:{each.stage.name}}}."
        )
    if not out.is_relative_to(each.folder) and (names := sorted(disk.names(out))):
        raise InputError(f"{out} holds other files ({abridge(names, 3)}). Name a new or empty folder.")


def _check_program(each: WantedStage) -> None:
    program = each.stage.arguments[0]
    for word in each.stage.arguments:
        _require_made(each, word, word.partition("=")[2] if word.startswith("-") else word, may_write=True)
    asked = each.settings.launcher
    if not asked.check_data:
        return
    has_other_path = launcher.is_detached(each.settings) and (asked.setup or asked.srun)
    if not (has_other_path or _is_awaited(each, program) or shutil.which(program)):
        cure = (
            f"Write `python {program}`, or ./{program} if it is executable."
            if os.path.isfile(program)
            else "Check its name."
        )
        raise InputError(f"there is no program {program}. {cure}")
    words = [word for word in each.stage.arguments if not _BEFORE_SCRIPT.fullmatch(word)]
    first, script, *_ = [*words, "", ""]
    is_script = _INTERPRETER.fullmatch(Path(first).name) and _SCRIPT.fullmatch(script)
    if is_script and not (os.path.exists(script) or _is_awaited(each, script)):
        raise _missing(script)
