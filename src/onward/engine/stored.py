"""Reads a checkpoint into any layout of ranks."""

import json
from functools import partial
from typing import Any

import torch
from safetensors import safe_open

from onward.engine import codec, modules
from onward.engine.saving import model_file
from onward.runs.checkpoints import Checkpoint


class Stored:
    """A verified checkpoint. Tensors that were on an accelerator come back on `device`."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> None:
        self.checkpoint, self._device = checkpoint, device
        self._trees: dict[int, Any] = {}
        self._files: dict[str, Any] = {}

    def tree(self, rank: int = 0) -> Any:
        """The encoded state that a rank wrote."""
        if rank not in self._trees:
            self._trees[rank] = json.loads((self.checkpoint.path / f"state.rank{rank}.json").read_bytes())
        return self._trees[rank]

    def decode(self, node: Any, like: Any = None, rank: int = 0) -> Any:
        """Part of `rank`'s tree. Where `like` has a shard, only this rank's rows are read, as a shard."""
        names = [f"state.rank{each}.safetensors" for each in range(self.checkpoint.ranks)]
        return codec.decode(node, partial(self._read, names, rank), like)

    def weight(self, key: str, like: Any = None) -> Any:
        return codec.decode(self.tree()["model"][key], partial(self._read, self._model_files(), 0), like)

    def weight_type(self, key: str) -> torch.dtype:
        """Found by reading one row at most. For a complex weight it is the type of its parts."""
        node = self.tree()["model"][key]
        file, name = self._open(self._model_files()[0]), node.get("parts", [node])[-1]["key"]
        shape = file.get_slice(name).get_shape()
        sample: torch.Tensor = file.get_slice(name)[:1] if shape and all(shape) else file.get_tensor(name)
        return sample.dtype

    def _model_files(self) -> list[str]:
        sharded = model_file(0, False) not in self.checkpoint.files
        return [model_file(rank, sharded) for rank in range(self.checkpoint.ranks)]

    def weights(self) -> dict[str, Any]:
        return {key: self.weight(key) for key in self.tree()["model"]}

    def tokenizer(self) -> str | None:
        return tokenizer_of(self.checkpoint)

    def _read(self, names: list[str], rank: int, node: dict[str, Any], like: Any) -> torch.Tensor:
        files = [self._open(name) for name in (names if node.get("sharded") else [names[rank]])]
        slices = [file.get_slice(node["key"]) for file in files]
        shapes = [each.get_shape() for each in slices]
        whole = [sum(shape[0] for shape in shapes), *shapes[0][1:]] if shapes[0] else []
        as_shard = modules.is_shard(like) and whole == list(like.shape)
        if as_shard:
            (start, stop), pieces = modules.own_rows(like), []
            for each, shape in zip(slices, shapes, strict=True):
                if max(0, start) < min(stop, shape[0]):
                    pieces.append(each[max(0, start) : min(stop, shape[0])])
                start, stop = start - shape[0], stop - shape[0]
            shard = torch.empty_like(like.detach(), dtype=pieces[0].dtype if pieces else slices[0][:1].dtype)
            if pieces:
                modules.local(shard).copy_(torch.cat(pieces))
            return shard
        # Always a copy: the file may be pruned while the tensor lives.
        pieces = [file.get_tensor(node["key"]) for file in files]
        tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
        if node.get("complex"):
            tensor = torch.view_as_complex(tensor)
        if "strides" in node:
            tensor = tensor.new_empty_strided(tensor.shape, node["strides"]).copy_(tensor)
        return tensor.to(self._device) if node["on_device"] else tensor

    def _open(self, name: str) -> Any:
        if name not in self._files:
            self._files[name] = safe_open(self.checkpoint.path / name, "pt")
        return self._files[name]


def tokenizer_of(checkpoint: Checkpoint) -> str | None:
    if "tokenizer.json" not in checkpoint.files:
        return None
    checkpoint.verify(["tokenizer.json"])
    return (checkpoint.path / "tokenizer.json").read_bytes().decode()
