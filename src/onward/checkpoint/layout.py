"""Where each object's state lies in a checkpoint's tree. These paths are format 1, and never change."""

WEIGHTS = "model"  # its tensors have a file of their own, under the plain model's keys
DTYPES = "dtypes"  # never written, since the weights' file tells them

# A name has one path, or one for each key of its state.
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
    "verbatim_text": "loop/verbatim_text",
    "test_fingerprint": "loop/test_fingerprint",
}


def paths(name: str) -> dict[str | None, str]:
    """By key of the state. None stands for the whole of it."""
    found = _PATHS.get(name, f"holders/{name}")
    return {None: found} if isinstance(found, str) else dict(found.items())


def split(path: str) -> list[str]:
    return path.split("/", 1 if path.startswith("holders/") else -1)  # a hook's name may hold a slash


def tree_file(rank: int) -> str:
    return f"state.rank{rank}.json"


def state_file(rank: int) -> str:
    return f"state.rank{rank}.safetensors"


def model_file(rank: int, sharded: bool) -> str:
    return f"model.rank{rank}.safetensors" if sharded else "model.safetensors"


def index_file(table: str) -> str:
    """It says where those tensors of `table` are that the file itself leaves out. Only in format 2."""
    return f"{table.rpartition('.')[0]}.index.json"
