"""What runs of earlier releases meant by what they stored."""

import json
import re
import shlex
from collections.abc import Mapping
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any

from onward.config import options, resolvers
from onward.run import disk
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.run.record import Record

READ_ANEW = (
    "This run's data is read correctly from here on. Its files now give other tokens than they did under the "
    "release that trained it, so new losses may not compare with the earlier ones."
)


def data_seed(checkpoint: Checkpoint) -> int | None:
    """Of a checkpoint from before `data_seed`: the data was built with the run's first `seed`, or by a script."""
    config = checkpoint.config()
    run = Run(checkpoint.path.parent.parent)
    first: Any = run.read().data_seed if run.exists() else None
    seed = config.get("seed", 0) if first is None else first
    return int(resolvers.resolve({"seed": seed}, "seed")) if "data" in config else None


def splits_by_tokens(tokenizer: str) -> bool:
    """Whether a saved tokenizer is that of a run on chats from before they were split by their messages."""
    return tokenizer.endswith('"chat": true}')


def with_split(tokenizer: str, checkpoint: Checkpoint, fingerprint: str | None) -> str:
    """Such a tokenizer, with all that decided its run's split: the templates, the day and the settings."""
    saved = json.loads(tokenizer)
    data = checkpoint.config().get("data") if "config.yaml" in checkpoint.files else None
    given = {key: each for key, each in (data or {}).items() if key in ("context", "pack", "val_fraction")}
    split = {**resolvers.resolve(given), "files": saved.get("files", {}), "fingerprint": fingerprint}
    if data and data.get("val_path") is not None:
        split["val_fraction"] = 0
    run = Run(checkpoint.path.parent.parent)
    attempts = run.read().attempts if run.exists() else []
    began = [each.started for each in attempts if each.start_step < checkpoint.step <= each.step]
    split["day"] = date.fromtimestamp(max(began, default=checkpoint.path.stat().st_mtime)).isoformat()
    return json.dumps({**saved, "split": split})


def read_language_otherwise(checkpoint: Checkpoint) -> bool:
    """Whether a language recipe read this checkpoint's files when it still normalised, stripped and split them."""
    if checkpoint.tree() is None or "config.yaml" not in checkpoint.files:
        return False
    data = checkpoint.config().get("data") or {}
    recipe = str(data.get("_target_")).removeprefix("onward.recipes.")
    reads = recipe in ("text.text", "documents.documents", "lm.corpus.corpus", "lm.chat.chat")
    named = any(map(data.get, ("path", "val_path", "test_path", "sources")))
    return reads and named and "verbatim_text" not in checkpoint.tree()["loop"]


def lacks_average(checkpoint: Checkpoint) -> bool:
    """Whether it is a folder of weights that MLflow was given without the average or task behind its score."""
    if not checkpoint.has_only_weights:
        return False
    if (tree := checkpoint.tree()) is None:
        return "hooks.ema" in str(checkpoint.config().get("hooks"))
    logged_model = "attributes" in tree or (checkpoint.path.parent.parent / "MLmodel").is_file()
    return bool(tree.get("unscored")) and not logged_model  # whose weights are always the scored ones


def has_recipe_data(checkpoint: Checkpoint) -> bool:
    """For a checkpoint from before the recipes put all that they know of their data in its `info`."""
    data = checkpoint.config().get("data") or {}
    return str(data.get("_target_")).startswith("onward.recipes.")


def earlier_paths(checkpoint: Checkpoint) -> list[Any]:
    """The data of a run from before `data_seed`, when a CSV too was read as plain text."""
    if "config.yaml" not in checkpoint.files:
        return []
    path = checkpoint.path / "config.yaml"
    if path.exists() and b"\ndata_seed:" in disk.read_bytes(path):  # spares every rank its checksum
        return []
    checkpoint.verify(["config.yaml"])
    data = disk.read_yaml(path).get("data")
    if not isinstance(data, Mapping):
        return []
    sources = data["sources"].values() if isinstance(data.get("sources"), Mapping) else [data]
    keys = ("path", "val_path", "test_path")
    return [each[key] for each in sources if isinstance(each, Mapping) for key in keys if each.get(key)]


def splits_by_seed(run: Run) -> bool:
    """Whether the run was made before `data_seed`, or has been added to a sweep that was."""
    oldest = Run(run.path.with_name("run_0"))
    runs = [run, oldest] if run.read().sweep and oldest.exists() else [run]
    return any("data_seed" not in each.config() for each in runs)


def keeping_split(config: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """`config` as it may replace the run's: a default `data_seed` would hide that the run is from before it."""
    idle = config.get("data_seed") is None and "data_seed" not in run.config()
    return {key: value for key, value in config.items() if not (idle and key == "data_seed")}


def with_direction(config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`config` with the `eval.mode` of `stored`, or of the run in its `run.dir`, if it leaves that open.

    A run that named none used to be given `min`, and it is still the same run when it is launched again.
    """
    given = config.get("eval") or {}
    if not isinstance(given, Mapping) or given.get("mode") is not None:
        return dict(config)
    before = (stored or stored_in(config.get("run"))).get("eval") or {}
    same = before.get("mode") and before.get("metric") == given.get("metric", "val/loss")
    return {**config, "eval": {**given, "mode": before["mode"]}} if same else dict(config)


def stored_in(place: object) -> dict[str, Any]:
    """The config of the run, or of the sweep's first, that the `run` section names. Empty if there is none."""
    folder = place.get("dir") if isinstance(place, Mapping) else None
    runs = [Run(folder), Run(Path(folder, "run_0"))] if isinstance(folder, str | PathLike) else []
    return next((run.config() for run in runs if run.exists()), {})


def with_launch_date(node: Any, run: Run | None) -> Any:
    """A stored config. `${date:}` beside `${oc.env:...}` used to be left in it, to be worked out at each start."""
    if run is None or "${date:" not in repr(node):
        return node
    if isinstance(node, Mapping):
        return {key: with_launch_date(item, run) for key, item in node.items()}
    if isinstance(node, list):
        return [with_launch_date(item, run) for item in node]
    day = date.fromtimestamp(run.read().created)
    call = r"""(?<!\\)\$\{date:\s*['"]?([^${}'"]*)['"]?\}"""
    return re.sub(call, lambda match: day.strftime(match[1] or "%Y-%m-%d"), node)


def as_of(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` less the keys that Onward's own options have gained since `stored`, if at their default."""
    kept = with_direction(config, stored)
    for group in ("model", "data", "task"):
        node = config.get(group)
        old = stored.get(group)
        if not (isinstance(node, Mapping) and isinstance(old, Mapping)) or node.keys() <= old.keys():
            continue
        if str(target := node.get("_target_")).startswith("onward.") and target == old.get("_target_"):
            takes = options.parameters(options.locate(target, group))
            idle = {
                key for key in node.keys() - old.keys() if key in takes and node[key] == takes[key].default
            }
            kept[group] = {key: value for key, value in node.items() if key not in idle}
    return kept


def launch_overrides(record: Record) -> list[str]:
    """Those of a sweep that did not store them, from the command that each of its runs has."""
    return [word for word in shlex.split(record.command) if re.match(r"[+~]*\w[\w.@/$-]*=|~\w", word)]
