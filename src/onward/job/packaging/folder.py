"""Writes the folder of a model: its weights, the code that builds it, and the names of the libraries that it needs.

MLflow's `infer_code_paths` is no substitute for `copy_modules`. On a model of two files it missed the one that
`forward` imports, and with the inference of requirements it took 12 s of CPU time, against 0.02 s here.
"""

import ast
import io
import json
import os
import shutil
import sys
import tempfile
import tokenize
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

import onward
from onward.checkpoint import huggingface, layout, writer
from onward.config import options, secrets, targets, trees
from onward.job.packaging import serving
from onward.recipes import generation
from onward.results.checkpoint_source import LOGGED_CODE, CheckpointSource
from onward.results.imports import OURS
from onward.results.loading import BASE_CONFIG, SavedJob
from onward.run import changes, files
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.run.source_files import Selection
from onward.train import from_config

LOADER = "onward_model"
_LOADER_SOURCE = '''"""Loads this model with the installed Onward, or else with the one that trained it."""

import sys
from importlib.util import find_spec
from pathlib import Path
from shutil import unpack_archive
from tempfile import mkdtemp


def _load_pyfunc(folder):
    if find_spec("onward") is None:
        sys.path.append(mkdtemp(prefix="onward-"))
        unpack_archive(Path(__file__).with_name("onward.zip"), sys.path[-1])
    from onward.job.packaging.serving import Model

    return Model(Path(folder))
'''
_EXTRAS = ("transformers", "peft", "tokenizers")


def write(run: Run, path: Path, out: Path) -> dict[str, Any]:
    """Fill `out/checkpoint` and `out/code`. Returns the `requirements`, any `warnings`, and the `tokens` of a text."""
    job = SavedJob(Checkpoint.open(path))
    config = job.checkpoint.config()
    data = out / "checkpoint"
    data.mkdir()
    os.chdir(run.launch_dir())
    code = CheckpointSource(job.checkpoint, run).code()
    with code.active():
        target = from_config.target_of(config, "model")
        info = {name: value for name, value in job.model_info.items() if name in targets.parameters(target)}
    if job.tokenizer is not None:
        info.pop("tokenizer", None)
        shutil.copyfile(path / layout.TOKENIZER, data / layout.TOKENIZER)
    writer.write_result(job.checkpoint, {**job.info, **info}, data)
    if (about := huggingface.description(job.checkpoint)) is not None:
        shutil.copyfile(path / layout.HUGGINGFACE, data / layout.HUGGINGFACE)
        if getattr(target, "takes_config_file", False):
            (data / BASE_CONFIG).write_text(json.dumps(about["config"]))
    (data / layout.CONFIG).write_bytes(changes.shareable(path / layout.CONFIG))
    copied = copy_modules(
        trees.target_modules([{"model": config["model"]}]), code.folders, data / LOGGED_CODE
    )
    _write_loader(out / "code")
    with tempfile.TemporaryDirectory() as elsewhere:
        os.chdir(elsewhere)
        model = serving.Model(data)
    return {
        "requirements": _requirements(copied.libraries),
        "warnings": copied.warnings,
        "tokens": model.tokenizer and generation.usual_length(generation.is_chat(model.tokenizer)),
    }


class Copied(NamedTuple):
    """What the copy imports from elsewhere, and what was done to it."""

    libraries: set[str]
    warnings: list[str]


def copy_modules(modules: list[str], folders: list[str], target: Path) -> Copied:
    """The Python files of `modules`, and of every module in `folders` that they import. Secrets are blanked."""
    target.mkdir()
    copied = Copied(set(), [])
    waiting = set(modules)
    seen = OURS | sys.stdlib_module_names
    while waiting := waiting - seen:
        name = waiting.pop()
        seen.add(name)
        found = _files_of(name, folders)
        if not found:
            copied.libraries.add(name)
        for relative, path in found.items():
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / relative)
            files.keep_private(path, target / relative, top=path.parents[len(relative.parts) - 1])
            if path.suffix != ".py":
                continue
            with tokenize.open(path) as file:
                text = file.read()
            if (clean := secrets.blank(text, code=True)) != text:
                (target / relative).write_text(clean, file.encoding)
                copied.warnings.append(
                    f"What looks like a secret in {relative} is left out of MLflow's copy."
                )
            waiting |= _imported(text)
    return copied


def _files_of(name: str, folders: list[str]) -> dict[Path, Path]:
    """By their place in the copy. A plain folder gives way to an installed library of its name."""
    installed = name in metadata.packages_distributions() if _is_plain_folder(name, folders) else False
    for folder in map(Path, [] if installed else folders):
        for root in (folder / f"{name}.py", folder / name, *folder.glob(f"{name}.*so")):
            paths = Selection(root, package=True).scan().files if root.exists() else {}
            if code := {path.relative_to(folder): path for path in paths if path.suffix in (".py", ".so")}:
                return code
    return {}


def _is_plain_folder(name: str, folders: list[str]) -> bool:
    places = [os.path.join(folder, name) for folder in folders]
    regular = any(os.path.isfile(f"{each}.py") or os.path.isfile(f"{each}/__init__.py") for each in places)
    return not regular and any(map(os.path.isdir, places))


def _imported(text: str) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # then nothing imports it either
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _write_loader(folder: Path) -> None:
    """Onward is not on an index, so it cannot be a requirement."""
    folder.mkdir()
    (folder / f"{LOADER}.py").write_text(_LOADER_SOURCE)
    (folder / "onward.zip").write_bytes(own_source())


@cache
def own_source() -> bytes:
    root = Path(onward.__path__[0])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in root.rglob("*.py"):
            archive.write(path, "onward" / path.relative_to(root))
        for path in options.PACKAGED.rglob("*.yaml"):
            archive.write(path, "onward/conf" / path.relative_to(options.PACKAGED))
    return packed.getvalue()


def _requirements(libraries: set[str]) -> list[str]:
    """Onward's own, and those that the model imports, each at its installed version."""
    declared = map(Requirement, metadata.requires("onward") or ())
    names = {each.name for each in declared if each.marker is None}
    names |= {name for name in _EXTRAS if name in sys.modules}
    if others := libraries - names:
        providers = metadata.packages_distributions()
        names |= {each for name in others for each in providers.get(name, ())[:1]}
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in sorted(names)}
    return [f"{name}=={each.version.partition('+')[0]}" for name, each in installed.items() if each]
