"""A checkpoint's format: its files, and where each state lies in its tree. These paths never change."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from onward.config import secrets
from onward.run.checkpoints import STRIPPED_STATE

CONFIG = "config.yaml"
TOKENIZER = "tokenizer.json"
HUGGINGFACE = "huggingface.json"

WEIGHTS = "model"  # its tensors have a file of their own, under the plain model's keys
DTYPES = "dtypes"  # never written, since the weights' file tells them

# In the order of a restore, with the hooks after the task. A name has one path, or one for each key of its state.
_PATHS: dict[str, str | dict[str, str]] = {
    "progress": "loop/progress",
    "batching": {"micro_batch_size": "loop/micro_batch_size", "batch_size": "loop/progress/batch_size"},
    "objections": "loop/objections",
    "fingerprint": "loop/fingerprint",
    "model": {
        "weights": WEIGHTS,
        "dtypes": DTYPES,
        "ties": "ties",
        "buffers": "buffers",
        "attributes": "attributes",
        "training_weights": "training_weights",  # where an optimizer trains at others than it evaluates at
    },
    "freezing": "components/freezing",
    "components": {"parts": "components/parts", "dtypes": DTYPES},
    "loss_scale": "loop/scale",
    "recorder": "loop/recorder",
    "logger": "loop/reports",
    "best": "loop/scores",
    "loop": "loop/agenda",
    "spike_policy": "loop/spike_policy",
    "spike_window": "loop/spike_window",
    "loss_level": "loop/loss_level",
    "anchors": "loop/anchors",
    "micro_batch_sizes": "loop/micro_batch_sizes",
    "events": "loop/events",
    "task": {"own": "holders/task", "buffers": "task_buffers", "attributes": "task_attributes"},
    "loader": "stream",
    "rewind": "rewind",
    "eval_weights": "eval_weights",
    "info": {
        "plain": "loop/info",
        "names": "loop/info_names",
        "tables": "loop/info_tables",
        "digests": "loop/info_digests",
    },
    "data_seed": "loop/data_seed",
    "test_fingerprint": "loop/test_fingerprint",
}
# A checkpoint may lack these without a word, since it may be older than they are.
OPTIONAL = {"objections", "spike_policy", "spike_window", "loss_level", "anchors"}
OPTIONAL |= {"micro_batch_sizes", "events", "rewind"}
# The keys of `loop` that go with the weights wherever they go alone.
_ABOUT_THE_DATA = (
    "info",
    "info_names",
    "info_digests",
    "data_seed",
    "fingerprint",
    "test_fingerprint",
)


class Scope(Enum):
    """Whose state it is, and so which ranks write it."""

    REPLICATED = auto()  # rank 0
    SHARDED = auto()  # the ranks of one replica, each its own rows
    PER_RANK = auto()  # all


def scope(name: str, key: str | None, owner: object) -> Scope:
    """Of one key of the state that `owner` has under `name`."""
    if name not in _PATHS:
        # A hook's averaged weights are as large as the model and the same on every rank, so they are saved once.
        return Scope.SHARDED if hasattr(owner, "eval_weights") else Scope.PER_RANK
    if name == "task" and getattr(owner, "replicated", False):
        return Scope.SHARDED
    if name in ("task", "loader", "rewind") or (name == "model" and key in ("buffers", "attributes")):
        return Scope.PER_RANK
    return Scope.SHARDED if name in ("model", "components", "eval_weights") else Scope.REPLICATED


def in_order(states: Mapping[str, Any]) -> dict[str, Any]:
    names = list(_PATHS)
    after_task = names.index("task") + 1
    names[after_task:after_task] = [name for name in states if name.startswith("hooks.")]
    return {name: states[name] for name in sorted(states, key=names.index)}


def paths(name: str) -> dict[str | None, str]:
    """By key of the state. None stands for the whole of it."""
    found = _PATHS.get(name, f"holders/{name}")
    return {None: found} if isinstance(found, str) else dict(found.items())


def split(path: str) -> list[str]:
    return path.split("/", 1 if path.startswith("holders/") else -1)  # a hook's name may hold a slash


def scores_by_weights_alone(tree: Mapping[str, Any]) -> bool:
    """Whether the checkpoint with this tree has no average and no state of the task, on which its score may rest."""
    return not (tree.get("eval_weights") or tree.get("holders", {}).get("task"))


def fingerprint_in(tree: Mapping[str, Any]) -> dict[str, str]:
    """Of the training and validation sets."""
    return dict(tree.get("loop", {}).get("fingerprint") or {})


def weights_tree(tree: Mapping[str, Any], step: int, files: list[str], **more: Any) -> str:
    """The model.json of a folder of weights alone, from rank 0's tree. `more` are entries to add or replace."""
    loop = secrets.blank_tree({key: part for key, part in tree["loop"].items() if key in _ABOUT_THE_DATA})
    kept = {WEIGHTS: tree[WEIGHTS], "ties": tree["ties"], "buffers": {}, "loop": loop}
    return json.dumps({**kept, "step": step, "files": files, **more})


def tree_file(rank: int) -> str:
    return f"state.rank{rank}.json"


def state_file(rank: int, stripped: bool = False) -> str:
    return STRIPPED_STATE.format(rank) if stripped else f"state.rank{rank}.safetensors"


def model_file(rank: int, sharded: bool) -> str:
    return f"model.rank{rank}.safetensors" if sharded else "model.safetensors"


def index_file(table: str) -> str:
    """It says where those tensors of `table` are that the file itself leaves out. Only in format 2."""
    return f"{table.rpartition('.')[0]}.index.json"
