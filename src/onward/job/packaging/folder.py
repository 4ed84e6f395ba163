"""Writes the files of a model, and tries them out away from the project."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from onward.checkpoint import layout, writer
from onward.config import options, trees
from onward.job.packaging import code, serving
from onward.recipes import generation
from onward.results import imports, loading
from onward.results.checkpoint_source import LOGGED_CODE, CheckpointSource
from onward.run import changes, disk
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.train import from_config

_CAUSAL_LM = "onward.recipes.huggingface.causal_lm"


def write(run: Run, path: Path, out: Path) -> dict[str, Any]:
    """Fill `out/checkpoint` and `out/code`. Returns the `requirements`, any `warnings`, and the `tokens` of a text."""
    checkpoint = Checkpoint.open(path)
    config = disk.read_yaml(path / "config.yaml")
    data = out / "checkpoint"
    data.mkdir()
    os.chdir(run.launch_dir())
    folders = CheckpointSource(checkpoint, run).folders()
    with imports.Code(folders).active():
        takes = options.parameters(from_config.target_of(config, "model"))
        info = {name: value for name, value in loading.data_info(checkpoint).items() if name in takes}
    if "tokenizer.json" in checkpoint.files and loading.saved_tokenizer(checkpoint) is not None:
        info.pop("tokenizer", None)
        shutil.copyfile(path / "tokenizer.json", data / "tokenizer.json")
    writer.write_result(checkpoint, {**loading.saved_info(checkpoint), **info}, data)
    if layout.HUGGINGFACE in checkpoint.files:
        shutil.copyfile(path / layout.HUGGINGFACE, data / layout.HUGGINGFACE)
        if config["model"]["_target_"] == _CAUSAL_LM:
            about = json.loads(disk.read_bytes(path / layout.HUGGINGFACE))
            (data / loading.BASE_CONFIG).write_text(json.dumps(about["config"]))
    (data / "config.yaml").write_bytes(changes.shareable(path / "config.yaml"))
    copied = code.copy(trees.target_modules([{"model": config["model"]}]), folders, data / LOGGED_CODE)
    code.write_loader(out / "code")
    with tempfile.TemporaryDirectory() as elsewhere:
        os.chdir(elsewhere)
        model = serving.Model(data)
    return {
        "requirements": code.requirements(copied.libraries),
        "warnings": copied.warnings,
        "tokens": model.tokenizer and generation.usual_length(generation.is_chat(model.tokenizer)),
    }
