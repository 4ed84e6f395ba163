"""Moves the state of the loop's parts into a checkpoint's contents, and back."""

import logging
from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch

from onward.engine import buffers, fingerprints, modules, optimizers, saving, weights
from onward.engine.api import is_stream
from onward.engine.devices import map_tensors
from onward.engine.parts import Agenda, Parts
from onward.engine.stored import Stored
from onward.engine.streams import StreamBatches, is_stateful
from onward.errors import InputError, abridge

log = logging.getLogger(__name__)


def _small_parts(parts: Parts) -> dict[str, Any]:
    return {
        "scale": parts.update.scale,
        "recorder": parts.recorder,
        "reports": parts.reports,
        "scores": parts.scores,
    }


def _is_shared(parts: Parts, holder: str) -> bool:
    """Averaged weights are as large as the model and the same on every rank, so they are saved once."""
    return holder == parts.events.supplier and holder != "task"


def contents(parts: Parts) -> saving.Contents:
    """This rank's part of a checkpoint. What all ranks share, rank 0 writes, unless it is sharded."""
    shares, events = parts.ranks.rank == 0 or parts.parallel.sharded, parts.events
    holders = {
        name: each for name, each in events.stateful().items() if shares or not _is_shared(parts, name)
    }
    state: dict[str, Any] = {
        "holders": {name: holder.state_dict() for name, holder in holders.items()},
        "buffers": parts.parallel.buffers.state_dict(),
        "stream": parts.batches.state_dict(),
    }
    if attributes := parts.parallel.buffers.attributes():
        state["attributes"] = attributes
    if task_buffers := parts.parallel.task_buffers.state_dict():
        state["task_buffers"] = task_buffers
        state["task_attributes"] = parts.parallel.task_buffers.attributes()
    if shares:
        state["components"] = parts.components.state_dict()
        state["eval_weights"] = {modules.plain(key): each for key, each in events.eval_weights().items()}
        state["ties"] = modules.ties(parts.model)
        state["loop"] = {
            **{name: part.state_dict() for name, part in _small_parts(parts).items()},
            "progress": parts.progress.state_dict(),
            "agenda": asdict(parts.agenda),
            "micro_batch_size": parts.derived_micro_batch_size,
            "fingerprint": parts.fingerprint.saved(),
            "info": {name: value for name, value in parts.data.info.items() if _is_numeric(value)},
        }
    return saving.encode(
        modules.weights(parts.model) if shares else {}, state, parts.ranks.rank, parts.parallel.sharded
    )


def _is_numeric(value: Any) -> bool:
    """Text is left out of a checkpoint's `info`, since it may come from the environment."""
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)


def check_storable(parts: Parts) -> None:
    """Refuse now what would otherwise fail at the first preemption."""
    contents(parts)
    if is_stream(parts.data.train) and is_stateful(parts.data.train):
        saving.encode({}, {"stream": parts.data.train.state_dict()}, 0, False)


class Restorer:
    def __init__(self, parts: Parts, stored: Stored, changes: Collection[str]) -> None:
        """`changes` are the config's keys that differ from the checkpoint's."""
        self._parts, self._stored, self._changes = parts, stored, changes
        # On another number of ranks, all take rank 0's own state.
        self._rank = parts.ranks.rank if stored.checkpoint.ranks == parts.ranks.size else 0

    def differs(self, part: str) -> bool:
        return any(f"{key}.".startswith(f"{part}.") for key in self._changes)

    def _own(self, name: str) -> Any:
        return self._stored.decode(self._stored.tree(self._rank)[name], rank=self._rank)

    def check_data(self) -> None:
        before = self._stored.decode(self._stored.tree()["loop"]["fingerprint"])
        if changes := fingerprints.changes(before, self._parts.fingerprint.now):
            raise InputError(
                f"The data has changed since the checkpoint: {abridge(changes, 3)}. Restore it, or name the new "
                "data with `onward resume RUN data.<key>=...`, or start a new run from this one with init.path."
            )

    def model(self) -> None:
        """In a model that was rebuilt with other settings, non-persistent buffers follow those."""
        parts, persistent, rebuilt = self._parts, self._stored.tree()["model"], self.differs("model")
        values = {
            key: value for key, value in self._buffers("buffers").items() if key in persistent or not rebuilt
        }
        load_buffers = partial(parts.parallel.buffers.load, values, persistent, cast=bool(self._retyped))
        load_buffers()  # before the weights, since some have grown or are new
        if problems := weights.load(parts.model, weights.of_checkpoint(self._stored)).problems():
            raise InputError(
                f"The checkpoint does not fit the model ({problems}). Use the model that was trained."
            )
        load_buffers()  # this rank's, over rank 0's
        if "attributes" in self._stored.tree(self._rank) and not rebuilt:
            parts.parallel.buffers.load_attributes(self._buffers("attributes"))
        parts.check_filled()

    def _buffers(self, name: str) -> Any:
        return map_tensors(self._own(name), lambda tensor: tensor.to(self._parts.device.torch))

    @cached_property
    def _retyped(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        """The old and new type of each parameter whose precision this resume has changed."""
        named, stored = self._parts.components.named, self._stored
        types = {
            name: (stored.weight_type(name), named[name].dtype.to_real())
            for name in named.keys() & stored.tree()["model"].keys()
        }
        return {name: (old, new) for name, (old, new) in types.items() if old != new}

    def training(self) -> None:
        parts, stored, tree = self._parts, self._stored, self._stored.tree()
        saved = stored.decode(tree["loop"])
        for name, part in _small_parts(parts).items():
            part.load_state_dict(saved[name])
        parts.agenda = Agenda(**saved["agenda"])
        if isinstance(parts.batches, StreamBatches):
            parts.batches.load_state_dict(self._own("stream"))
        components = stored.decode(tree["components"], self._layout(tree["components"]))
        for part in components["parts"].values():
            for optimizer in part["optimizers"]:
                states = optimizer["parameters"]
                for name in states.keys() & self._retyped.keys():
                    states[name] = optimizers.retyped(states[name], *self._retyped[name])
        parts.components.load_state_dict(components)

    def open(self) -> None:
        """Call `before_fit`, and restore the task and hooks.

        What `before_fit` does to the model it did at the first start, and training has moved on from there.
        So that is undone, except for a hook or task that is new or has other settings.
        """
        parts, events = self._parts, self._parts.events
        changed = {name for name in events.holders if self.differs(name)}
        if events.wanted("before_fit"):
            sums, snapshot, media = self._sums(), parts.parallel.buffers.snapshot(), parts.recorder.media
            parts.recorder.media = None  # the first start has written them
            events.call("before_fit", skip=changed)
            parts.recorder.media = media
            buffers.roll_back(snapshot)
            if self._sums() != sums:
                self.model()
            parts.components.load_freezing(self._stored.tree()["components"]["freezing"])
            events.call("before_fit", skip=events.holders.keys() - changed)
        self._holders()

    def _sums(self) -> list[Any]:
        return [modules.local(each).sum().item() for each in self._parts.parallel.parameters]

    def _layout(self, node: Any) -> Any:
        """A tree like the saved components', with each parameter in the places of its optimizer state."""
        named = self._parts.components.named

        def like(optimizer: Any) -> Any:
            states = optimizer["parameters"].items()
            return {"parameters": {key: dict.fromkeys(state, named.get(key)) for key, state in states}}

        return {
            "parts": {
                name: {"optimizers": [*map(like, part["optimizers"])]} for name, part in node["parts"].items()
            }
        }

    def _holders(self) -> None:
        parts, stored = self._parts, self._stored
        for name, holder in parts.events.stateful().items():
            rank = 0 if _is_shared(parts, name) else self._rank
            if name not in (tree := stored.tree(rank))["holders"]:
                log.warning(f"The checkpoint has no state for {name}, so it starts afresh.")
                continue
            like = holder.state_dict() if parts.parallel.sharded else None
            state = stored.decode(tree["holders"][name], like, rank)
            if name == "task" and "task_buffers" in tree and not self.differs("task"):
                parts.parallel.task_buffers.load(
                    self._buffers("task_buffers"), state, cast=bool(self._retyped)
                )
                parts.parallel.task_buffers.load_attributes(self._buffers("task_attributes"))
            holder.load_state_dict(state)
