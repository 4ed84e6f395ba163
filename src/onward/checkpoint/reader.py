"""Reads a checkpoint into any layout of ranks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, cast

import torch

from onward.checkpoint import codec, layout
from onward.checkpoint.tensor_files import Table
from onward.errors import InputError
from onward.parallel.mesh import as_shard, is_shard, own_rows
from onward.run import upgrade
from onward.run.checkpoints import Checkpoint


class LazyWeights(Mapping[str, Any]):
    """Reads each tensor when it is asked for, so that loading needs no second copy of the model."""

    def __init__(self, keys: Collection[str], read: Callable[[str], Any]) -> None:
        self._keys = keys
        self._read = read

    def __getitem__(self, key: str) -> Any:
        return self._read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class CheckpointReader:
    """Owns the open files of a verified checkpoint. Tensors that were on an accelerator come back on `device`."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> None:
        self.checkpoint = checkpoint
        self._ranks = range(checkpoint.ranks)
        self._sharded = layout.model_file(0, False) not in checkpoint.files
        self._device = device
        self._tables: dict[str, Table] = {}

    def __enter__(self) -> "CheckpointReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """What is read afterwards opens its file again."""
        while self._tables:
            self._tables.popitem()[1].close()

    def _open(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self.checkpoint.path / name, self.checkpoint.file)
        return self._tables[name]

    @cached_property
    def _bare_tree(self) -> dict[str, Any]:
        """For a file of weights that came without one."""
        keys = self._open(layout.model_file(0, False)).names()
        weights = {key: {"$": "tensor", "key": key, "on_device": False} for key in keys}
        return {layout.WEIGHTS: weights, "ties": [], "buffers": {}}

    def _node(self, path: str, rank: int) -> Any:
        node = self.checkpoint.tree(rank) or self._bare_tree
        for key in layout.split(path):
            node = node.get(key, ...) if node is not ... else node
        return node

    def _holds(self, path: str, rank: int = 0) -> bool:
        return path == layout.DTYPES or self._node(path, rank) is not ...

    def has(self, name: str, key: str | None = None, rank: int = 0) -> bool:
        """Whether there is a state under `name`, or that key of it."""
        paths = layout.paths(name)
        return self._holds(next(iter(paths.values())) if key is None else paths[key], rank)

    def read(self, path: str, like: Any = None, rank: int = 0) -> Any:
        """Part of `rank`'s tree. Where `like` has a shard, only this rank's rows are read, as a shard."""
        if path == layout.WEIGHTS:
            return self.weights(like)
        if path == layout.DTYPES:
            return self._dtypes()
        return codec.decode(self._node(path, rank), self._state_tensor(rank), like)

    def _state_tensor(self, rank: int) -> Callable[[dict[str, Any], Any], torch.Tensor]:
        names = [layout.state_file(each, self.checkpoint.is_stripped) for each in self._ranks]
        return partial(self._tensor, names, rank)

    def state(self, name: str, key: str | None = None, rank: int = 0, like: Any = None) -> Any:
        """The state saved under `name`, or one key of it. Shards are joined, unless `like` has one there."""
        return self.read(layout.paths(name)[key], like, rank)

    def get(self, name: str, key: str | None = None, default: Any = None) -> Any:
        """As `state`, for what a checkpoint may lack."""
        return self.state(name, key) if self.has(name, key) else default

    def info(self) -> dict[str, Any]:
        """What the checkpoint has of the data's `info`."""
        return {**self.get("info", "plain", {}), **self.get("info", "tables", {})}

    def rates(self) -> dict[str, dict[str, Any]]:
        """For each component, the state of its schedule, without that of its optimizers."""
        parts = layout.paths("components")["parts"]
        return {
            name: {key: codec.decode(part[key], self._state_tensor(0)) for key in ("rate", "lr_used")}
            for name, part in self._node(parts, 0).items()
        }

    def lacks_task(self) -> bool:
        """Whether it is a folder of weights alone, from a run whose task has a state."""
        return bool(self._holds("unscored") and self.read("unscored"))

    def fingerprints(self) -> dict[str, str]:
        """Of all the data's sets."""
        return {**self.get("fingerprint", default={}), **self.get("test_fingerprint", default={})}

    def weights(self, like: Mapping[str, Any] | None = None) -> LazyWeights:
        nodes = self._node(layout.WEIGHTS, 0)
        read = partial(self._tensor, [layout.model_file(rank, self._sharded) for rank in self._ranks], 0)
        return LazyWeights(nodes, lambda key: codec.decode(nodes[key], read, (like or {}).get(key)))

    def has_average(self) -> bool:
        """Whether evaluation used a hook's `eval_weights` in place of some of `weights`."""
        return self.has("eval_weights") and bool(self._node("eval_weights", 0))

    def average(self, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self.read("eval_weights", like) if self.has_average() else {}

    def scored_weights(self, like: Mapping[str, Any] | None = None) -> LazyWeights:
        """Those that evaluation used: a hook's `eval_weights`, and the model's own where it gave none."""
        if upgrade.lacks_average(self.checkpoint):
            raise InputError(
                f"{self.checkpoint.path} has the trained weights alone, and the run's scores rest on an average or the "
                "task's state. Name the run, or download the folder again after `onward sync RUN`. For these weights "
                "as they are, add --no-ema, or name their file in init.path."
            )
        weights = self.weights(like)
        averaged = self.average(like)
        for names in self.state("model", "ties"):  # an average may be listed under one name of a tied weight
            averaged.update({name: averaged[twin] for twin in names if twin in averaged for name in names})
        return LazyWeights(
            weights, lambda key: averaged[key].to(weights[key].dtype) if key in averaged else weights[key]
        )

    def model_state(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """For a `ModelState` in one process: rank 0's, around its trained or its scored `weights`."""
        return {
            "weights": weights,
            "dtypes": self._dtypes(),
            "ties": self.state("model", "ties"),
            "buffers": {key: weights.get(key, own) for key, own in self.state("model", "buffers").items()},
            "attributes": self.get("model", "attributes", {}),
        }

    def _dtypes(self) -> dict[str, torch.dtype]:
        """Of the weights that are floats. For a complex one, that of its parts."""
        file = self._open(layout.model_file(0, self._sharded))
        nodes = {key: node for key, node in self._node(layout.WEIGHTS, 0).items() if isinstance(node, dict)}
        stored = {
            key: node["parts"][-1] if node.get("$") == "sparse" else node for key, node in nodes.items()
        }
        types = {
            key: file.float_type(node["key"]) for key, node in stored.items() if node.get("$") == "tensor"
        }
        return {key: dtype for key, dtype in types.items() if dtype is not None}

    def _tensor(self, names: list[str], rank: int, node: dict[str, Any], like: Any) -> torch.Tensor:
        key = node["key"]
        holders = names[: node.get("shards")] if node.get("sharded") else [names[rank]]
        files = [self._open(name) for name in holders]
        shapes = [file.shape(key) for file in files]
        whole = [sum(shape[0] for shape in shapes), *shapes[0][1:]] if shapes[0] else []
        if is_shard(like) and (whole[:-1] if node.get("complex") else whole) == list(like.shape):
            start, stop = own_rows(like)
            pieces = []
            for file, (rows, *_) in zip(files, shapes, strict=True):
                if max(0, start) < min(stop, rows):
                    pieces.append(file.rows(key, max(0, start), min(stop, rows)))
                start -= rows
                stop -= rows
            pieces = pieces or [files[0].tensor(key)[:0]]
            # A weight is copied into the model. Other state may be kept, so it gets memory that torch aligned.
            is_weight = holders[0].startswith("model.")
            own = pieces[0] if is_weight and len(pieces) == 1 else torch.cat(pieces)
            return as_shard(torch.view_as_complex(own) if node.get("complex") else own, like)
        pieces = [file.tensor(key) for file in files]
        tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()  # in memory that torch aligned
        if node.get("complex"):
            tensor = torch.view_as_complex(tensor)
        if "strides" in node:
            tensor = tensor.new_empty_strided(tensor.shape, node["strides"]).copy_(tensor)
        return tensor.to(self._device) if node["on_device"] else tensor


def tokenizer_of(checkpoint: Checkpoint) -> str | None:
    text = checkpoint.text(layout.TOKENIZER)
    return text and upgrade.tokenizer(text, checkpoint)


def data_seed_of(checkpoint: Checkpoint) -> int | None:
    """None if a script built the data. Every rank asks, so the tree's checksum is left to their shared check."""
    try:
        with CheckpointReader(checkpoint) as reader:
            if reader.has("data_seed"):
                return cast(int | None, reader.state("data_seed"))
    except (ValueError, FileNotFoundError):
        checkpoint.verify()  # names the damage
        raise
    return upgrade.data_seed(checkpoint)
