"""Writes the files of a model, and tries them out away from the project."""

import json
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from onward.checkpoint import huggingface, layout, tensor_files
from onward.checkpoint.codec import Encoder
from onward.checkpoint.reader import CheckpointReader, data_seed_of
from onward.config import options, trees
from onward.job.packaging import code, serving
from onward.recipes import generation
from onward.results import imports, loading
from onward.results.checkpoint_source import LOGGED_CODE, CheckpointSource
from onward.run import changes, disk
from onward.run.checkpoints import WEIGHTS_TREE, Checkpoint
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
    _write_weights(checkpoint, {**loading.saved_info(checkpoint), **info}, data)
    if huggingface.FILE in checkpoint.files:
        shutil.copyfile(path / huggingface.FILE, data / huggingface.FILE)
        if config["model"]["_target_"] == _CAUSAL_LM:
            about = json.loads(disk.read_bytes(path / huggingface.FILE))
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


def _write_weights(checkpoint: Checkpoint, info: dict[str, Any], folder: Path) -> None:
    weights = Encoder(share=False)
    rest = Encoder()
    with closing(CheckpointReader(checkpoint)) as reader:
        scored = reader.scored_weights()
        tree = {
            layout.WEIGHTS: {key: weights.encode(value, key) for key, value in scored.items()},
            "loop": {
                "info": trees.without_secrets(rest.encode(info, "info")),
                "info_names": [],
                "data_seed": data_seed_of(checkpoint),
            },
            "step": checkpoint.step,
            "unscored": reader.holds("holders/task") and bool(reader.read("holders/task")),
        }
        buffers = {key: scored.get(key, own) for key, own in reader.read("buffers").items()}
        tree["buffers"] = rest.encode(buffers, "buffers")
        for key in ("ties", "attributes"):
            if reader.holds(key):
                tree[key] = rest.encode(reader.read(key), key)
    tables = {layout.model_file(0, False): weights.tensors, layout.state_file(0): rest.tensors}
    tables = {name: tensors for name, tensors in tables.items() if tensors}
    for name, tensors in tables.items():
        tensor_files.write(folder / name, tensors)
    (folder / WEIGHTS_TREE).write_text(json.dumps({**tree, "files": list(tables)}))
