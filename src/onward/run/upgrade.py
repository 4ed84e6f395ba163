"""What runs of earlier releases meant by what they stored. Nothing else knows of an earlier release.

An older config, or tree of state, is one that lacks `data_seed`. A config is translated as it is read, by
`Run.config` and `Checkpoint.config`, into one that says in today's options what its run did.
"""

import json
import re
import shlex
from collections.abc import Mapping
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from onward.config import fields, resolvers, targets, trees
from onward.run import disk, journal
from onward.run.record import Record, Spare, read_if_sound

Config = dict[str, Any]

READ_ANEW = (
    "This run's data is read correctly from here on. Its files now give other tokens than they did under the "
    "release that trained it, so new losses may not compare with the earlier ones."
)

_LANGUAGE_DATA = [
    f"onward.recipes.{name}"
    for name in ("text.text", "documents.documents", "lm.corpus.corpus", "lm.chat.chat")
]
# By `_target_`: the arguments with which it takes what the releases took, and a new run is refused.
_ARGUMENTS = {
    **{target: {"as_before": True} for target in _LANGUAGE_DATA},
    "onward.recipes.huggingface.causal_lm": {"decoder_only": False},
}
_DATE = re.compile(r"""(?<!\\)\$\{date:\s*['"]?([^${}'"]*)['"]?\}""")


class Checkpoint(Protocol):
    """What is asked of a `checkpoints.Checkpoint`, which itself reads its config through this module."""

    @property
    def path(self) -> Path: ...
    @property
    def step(self) -> int: ...
    @property
    def files(self) -> Mapping[str, Any]: ...
    @property
    def has_only_weights(self) -> bool: ...
    def config(self) -> Config: ...
    def tree(self) -> Any: ...
    def verify(self, names: list[str]) -> None: ...


def translate(stored: Mapping[str, Any], folder: Path) -> Config:
    """A config of the run in `folder`, with all that it leaves unsaid: a setting that it lacks has its default."""
    return trees.with_defaults(_explicit(stored, folder) if _is_older(stored) else stored)


def for_storing(config: Config, folder: Path) -> Config:
    """`config` as it replaces the run's. An older run stays one, for the sake of the runs that join its sweep."""
    if not _is_older(_stored(folder)):
        return config
    short = _without_seed(_without_arguments(config))
    return short if translate(short, folder)["data_seed"] == config.get("data_seed") else config


def keep_first_seed(record: Record, changes: trees.Diff, folder: Path) -> None:
    """It goes on building an older run's data, so the record takes it before the config loses it."""
    if "seed" in changes and record.data_seed is None and _is_older(_stored(folder)):
        record.data_seed = changes["seed"][0]


def retargeted(config: Config, before: Config) -> Config:
    """`config` less the arguments that were only implied by a `_target_` which `before` had in its place."""
    kept = dict(config)
    for group in ("model", "data"):
        node = config.get(group)
        if isinstance(node, Mapping) and isinstance(before.get(group), Mapping):
            implied = _arguments_of(before[group]).items() - _arguments_of(node).items()
            kept[group] = {key: item for key, item in node.items() if (key, item) not in list(implied)}
    return kept


def repeated(config: Config, folder: Path) -> Config:
    """What the command that made the run in `folder` means by `config`, when it is given again."""
    stored = _stored(folder)
    config = _as_of(stored, config)
    return _explicit(config, folder) if _is_older(stored) else config


def joining(config: Config, sweep: Path) -> Config:
    """`config` as a run that is added to `sweep` stores it. In an older sweep each seed has a split of its own."""
    stored = _stored(sweep / "run_0")
    config = _as_of(stored, config)
    return _without_seed(config) if _is_older(stored) and config.get("data_seed") is None else config


def with_direction(config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Config:
    """`config` with the `eval.mode` of `stored`, or of the run in its `run.dir`, if it leaves that open.

    A run that named none used to be given `min`, and it is still the same run when it is launched again.
    """
    given = config.get("eval") or {}
    if not isinstance(given, Mapping) or given.get("mode") is not None:
        return dict(config)
    before = (stored or stored_in(config.get("run"))).get("eval") or {}
    same = before.get("mode") and before.get("metric") == given.get("metric", "val/loss")
    return {**config, "eval": {**given, "mode": before["mode"]}} if same else dict(config)


def stored_in(place: object) -> Config:
    """The config of the run, or of the sweep's first, that the `run` section names. Empty if there is none."""
    folder = place.get("dir") if isinstance(place, Mapping) else None
    if not isinstance(folder, str | PathLike):
        return {}
    return _stored(Path(folder).expanduser()) or _stored(Path(folder, "run_0").expanduser())


def _is_older(stored: Mapping[str, Any]) -> bool:
    return bool(stored) and "data_seed" not in stored


def _stored(folder: Path) -> Config:
    """Empty if `folder` is no run. Other tools write a config.yaml too."""
    names = disk.names(folder)
    is_run = "config.yaml" in names and ("run.json" in names or "metrics.jsonl" in names)
    return disk.read_yaml(folder / "config.yaml") if is_run else {}


def _record(folder: Path) -> Record | None:
    return read_if_sound(folder / "run.json") or Spare(folder).read()


def _explicit(config: Mapping[str, Any], folder: Path) -> Config:
    record = _record(folder)
    explicit: Config = _translated(config, date.fromtimestamp(record.created) if record else None)
    if "data" in config and config.get("data_seed") is None:  # else a script built the data
        # The run's first `seed` built its data. The record has that one, once it has been changed.
        first = record.data_seed if record else None
        explicit["data_seed"] = config.get("seed", 0) if first is None else first
    return explicit


def _translated(node: Any, launched: date | None) -> Any:
    if isinstance(node, Mapping):
        translated = {key: _translated(item, launched) for key, item in node.items()}
        return {**translated, **_arguments_of(node), **translated}
    if isinstance(node, list):
        return [_translated(item, launched) for item in node]
    if isinstance(node, str) and launched:  # beside `${oc.env:...}`, a `${date:}` was left in the config
        return _DATE.sub(lambda match: launched.strftime(match[1] or "%Y-%m-%d"), node)
    return node


def _arguments_of(node: Mapping[str, Any]) -> Mapping[str, Any]:
    return _ARGUMENTS.get(str(node.get("_target_")), {})


def _without_arguments(node: Any) -> Any:
    if isinstance(node, Mapping):
        implied = list(_arguments_of(node).items())
        return {key: _without_arguments(item) for key, item in node.items() if (key, item) not in implied}
    return [_without_arguments(item) for item in node] if isinstance(node, list) else node


def _without_seed(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "data_seed"}


def _as_of(stored: Config, config: Config) -> Config:
    """`config` less the keys that Onward's own options have gained since `stored`, if at their default."""
    kept = with_direction(config, stored)
    for group in ("model", "data", "task"):
        node = config.get(group)
        old = stored.get(group)
        if not (isinstance(node, Mapping) and isinstance(old, Mapping)) or node.keys() <= old.keys():
            continue
        if str(target := node.get("_target_")).startswith("onward.") and target == old.get("_target_"):
            takes = targets.parameters(targets.locate(target, group))
            gained = (node.keys() - old.keys()) & takes.keys()
            idle = {key for key in gained if node[key] == trees.plain(takes[key].default)}
            kept[group] = {key: value for key, value in node.items() if key not in idle}
    return kept


def launch_overrides(record: Record) -> list[str]:
    """Those of a sweep that did not store them, from the command that each of its runs has."""
    return [word for word in shlex.split(record.command) if re.match(r"[+~]*\w[\w.@/$-]*=|~\w", word)]


def tested(content: bytes, step: int) -> dict[str, float]:
    """What `Record.tested` would be, from a journal. A name that was logged before the last step is a hook's curve."""
    for line, start in journal.at(content, step):
        new = {name: v for name, v in line.items() if content.find(json.dumps(name).encode(), 0, start) < 0}
        if new and all(name.startswith("test/") for name in line):
            return new
    return {}


def data_seed(checkpoint: Checkpoint) -> int | None:
    """Of a checkpoint whose tree does not have it. None if a script built the data."""
    checkpoint.verify(["config.yaml"])
    seed = resolvers.resolve(checkpoint.config(), "data_seed")
    return None if seed is None else int(fields.check("seed", seed, int))


def tokenizer(text: str, checkpoint: Checkpoint) -> str:
    """A saved one. For chats that were split by their tokens, it gains all that decided the split."""
    if not text.endswith(
        '"chat": true}'
    ):  # today's `split` follows that key, and it is too large to parse for it
        return text
    checkpoint.verify([name for name in ("state.rank0.json", "config.yaml") if name in checkpoint.files])
    saved = json.loads(text)
    data = _data(checkpoint)
    split = resolvers.resolve({key: data[key] for key in ("context", "pack", "val_fraction") if key in data})
    if data.get("val_path") is not None:
        split["val_fraction"] = 0
    split["files"] = saved.get("files", {})
    split["fingerprint"] = _loop(checkpoint).get("fingerprint", {}).get("content of train")
    record = _record(checkpoint.path.parent.parent)
    attempts = record.attempts if record else []
    began = [each.started for each in attempts if each.start_step < checkpoint.step <= each.step]
    split["day"] = date.fromtimestamp(max(began, default=checkpoint.path.stat().st_mtime)).isoformat()
    return json.dumps({**saved, "split": split})


def read_language_otherwise(checkpoint: Checkpoint) -> bool:
    """Whether a language recipe read this checkpoint's files when it still normalised, stripped and split them."""
    if not _is_older(_loop(checkpoint)):
        return False
    data = _data(checkpoint)
    named = any(map(data.get, ("path", "val_path", "test_path", "sources")))
    return named and data.get("_target_") in _LANGUAGE_DATA


def describe_rounded_weights(checkpoint: Checkpoint, record: Record) -> str | None:
    """Release 1, whose attempts record no precision, gathered FSDP's weights in float32."""
    if "model.safetensors" in checkpoint.files or any(each.precision for each in record.attempts):
        return None
    return (
        f"FSDP gathered this run's weights in float32 up to step {checkpoint.step}, and now gathers "
        "them in half precision. From here on its numbers differ from release 1's by rounding."
    )


def lacks_average(checkpoint: Checkpoint) -> bool:
    """Whether it is a folder of weights that MLflow was given without the average or task behind its score."""
    if not checkpoint.has_only_weights:
        return False
    if (tree := checkpoint.tree()) is None:
        return "hooks.ema" in str(checkpoint.config().get("hooks"))
    return bool(tree.get("unscored")) and not is_logged_model(checkpoint)


def is_logged_model(checkpoint: Checkpoint) -> bool:
    """Whether it is the folder of a model in MLflow, whose only weights are the scored ones."""
    if not checkpoint.has_only_weights:
        return False
    return "attributes" in (checkpoint.tree() or {}) or (checkpoint.path.parent.parent / "MLmodel").is_file()


def has_recipe_data(checkpoint: Checkpoint) -> bool:
    """For a checkpoint from before the recipes put all that they know of their data in its `info`."""
    return str(_data(checkpoint).get("_target_")).startswith("onward.recipes.")


def _data(checkpoint: Checkpoint) -> Config:
    return checkpoint.config().get("data") or {} if "config.yaml" in checkpoint.files else {}


def _loop(checkpoint: Checkpoint) -> Config:
    return dict((checkpoint.tree() or {}).get("loop", {}))
