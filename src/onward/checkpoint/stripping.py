"""Takes the optimizers' tensors out of a checkpoint. What stays gets new names, so the manifest alone decides."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onward.checkpoint import layout
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint, file_entry

# A file of state, or the draft of one or of the manifest.
_STATE = re.compile(
    r"(state|cleaned)\.rank\d+\.(safetensors|index\.json)|frozen\.state\..+\.safetensors"
    r"|\.(cleaned\.rank\d+|manifest)\..+tmp"
)
_CHUNK = 1 << 22


class Stripping:
    """Owns what one verified checkpoint is to keep of its state, and the files that are to go."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        trees = [checkpoint.tree(rank) for rank in range(checkpoint.ranks)]
        parts = [part for tree in trees for part in tree.get("components", {}).get("parts", {}).values()]
        optimizers = [part["optimizers"] for part in parts]
        # A hook may hold one of an optimizer's tensors, which is then stored once, under either's key.
        self._dropped = set(_keys(optimizers, [])) - set(_keys(trees, optimizers))
        self._ranks = range(checkpoint.ranks if self._dropped and not checkpoint.is_stripped else 0)
        tables = [layout.state_file(rank) for rank in self._ranks]
        self._places = [self._kept_places(table) for table in tables]
        used = {place[0] for places in self._places for place in places.values()}
        self._kept = {
            name: entry
            for name, entry in checkpoint.files.items()
            if name in used or not (tables and _STATE.fullmatch(name))
        }
        names = filter(_STATE.fullmatch, disk.names(checkpoint.path))
        self.needless = [checkpoint.path / name for name in names if name not in self._kept]
        spans = [entry["data_offsets"] for table in tables for entry in self._header(table)[1].values()]
        self.new_bytes = sum(stop - start for start, stop in spans)

    def _kept_places(self, table: str) -> dict[str, list[str]]:
        places = json.loads(self._checkpoint.text(layout.index_file(table)) or "{}").get("places", {})
        return {key: place for key, place in places.items() if key not in self._dropped}

    def _header(self, table: str) -> tuple[int, dict[str, Any]]:
        """Where the data starts, and the entries of the tensors that stay, in the order that aligns them."""
        with self._checkpoint.file(table).open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        keys = header.keys() - self._dropped - {"__metadata__"}
        return 8 + size, {
            key: header[key] for key in sorted(keys, key=lambda k: (header[k]["data_offsets"], k))
        }

    def _copy(self, table: str, target: Path) -> None:
        """The library would hold all the tensors in memory, of which a login node has little."""
        base, entries = self._header(table)
        header = {}
        offset = 0
        for key, entry in entries.items():
            start, stop = entry["data_offsets"]
            header[key] = {**entry, "data_offsets": [offset, offset + stop - start]}
            offset += stop - start
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self._checkpoint.file(table).open("rb") as source, target.open("wb") as file:
            files.keep_private(self._checkpoint.file(table), target)
            file.write(len(text).to_bytes(8, "little") + text)
            for start, stop in (entry["data_offsets"] for entry in entries.values()):
                source.seek(base + start)
                for position in range(start, stop, _CHUNK):
                    file.write(source.read(min(_CHUNK, stop - position)))

    def apply(self) -> None:
        """Only under the run's writer lock."""
        folder = self._checkpoint.path
        listed = dict(self._kept)
        for rank, places in zip(self._ranks, self._places, strict=True):
            table = folder / layout.state_file(rank, stripped=True)
            files.replace(table, partial(self._copy, layout.state_file(rank)), alone=True)
            listed[table.name] = file_entry(table)
            if places:
                index = folder / layout.index_file(table.name)
                files.write_atomically(index, json.dumps({"places": places}))
                listed[index.name] = file_entry(index)
        if self._ranks:
            files.sync(folder)
            files.write_atomically(
                folder / "manifest.json", replace(self._checkpoint, files=listed).manifest()
            )
        files.sync(folder)
        for path in self.needless:
            if path.name not in listed:  # else an earlier try had left it, and it has been written again
                disk.writing(path, partial(path.unlink, missing_ok=True))


def has_foreign_files(checkpoint: Checkpoint) -> bool:
    """Whether a person or a hook has put something into its folder."""
    names = set(disk.names(checkpoint.path)) - {"manifest.json", *checkpoint.files}
    return not all(map(_STATE.fullmatch, names))


def _keys(node: Any, skipped: list[Any]) -> Iterator[str]:
    """Of the tensors in a tree, but for those below the `skipped` nodes."""
    if isinstance(node, dict) and node.get("$") == "tensor":
        yield node["key"]
    elif isinstance(node, dict | list) and not any(node is each for each in skipped):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _keys(child, skipped)
