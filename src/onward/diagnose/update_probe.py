"""The hook by which `onward diff` sees each update, in terms that do not depend on the ranks or the device."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from onward.backend import compat
from onward.backend.tensors import is_wrapper, map_tensors, tensors_in
from onward.diagnose.drill_hooks import hash_of
from onward.model import structure
from onward.parallel.mesh import is_shard
from onward.train.trainer import Hook, Trainer, engine_of

FILE = "updates.jsonl"


def digests(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: hash_of(map_tensors(value, _whole))[:16] for key, value in values.items()}


def _batch_digest(data: Any) -> str:
    plain = [each for each in compat.leaves(data) if type(each) in (str, int, float)]
    return digests({"": [tensors_in(data), plain]})[""]


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if is_shard(tensor) else tensor
    whole = whole.detach().to_dense()
    return whole if is_wrapper(whole) else whole.cpu().contiguous()


class UpdateProbe(Hook):
    """Owns the note on the update in hand, from update `first` on. Without `named`, the weights share one digest."""

    self_contained = True

    def __init__(self, first: int, named: bool) -> None:
        self._first = first
        self._named = named
        self._note: dict[str, Any] = {}

    def before_fit(self, trainer: Trainer) -> None:
        engine = engine_of(trainer)
        fetch = engine.loader.next
        step = engine.components.step
        add = engine.logger.add

        def fetching(*position: Any) -> Any:
            batch = fetch(*position)
            if trainer.state.step + 1 >= self._first:
                self._begin(trainer, batch)
            return batch

        def stepping(*arguments: Any) -> None:  # an optimizer may change the gradients
            if self._note:
                gradients = {key: each.grad for key, each in structure.aliases(trainer.model).items()}
                self._note["gradients"] |= self._digests(gradients)
            step(*arguments)

        def adding(result: Any) -> None:
            if self._note:
                self._note["loss"] = repr(result.sums["loss"])
            add(result)

        engine.loader.next = fetching  # type: ignore[assignment, method-assign]
        engine.components.step = stepping  # type: ignore[assignment, method-assign]
        engine.logger.add = adding  # type: ignore[method-assign]

    def _begin(self, trainer: Trainer, batch: Any) -> None:
        micros = [(each.size, _batch_digest(each.data)) for each in batch.micros if each.real]
        micros = sorted(each for own in engine_of(trainer).mesh.ranks.gather(micros) for each in own)
        self._note = {
            "before": self._digests(structure.weights(trainer.model)),
            "samples": hash_of(batch.origin),
            "split": [size for size, _ in micros],
            "batch": hash_of(micros),
            "gradients": {},
        }

    def after_step(self, trainer: Trainer) -> None:
        if not self._note:
            return
        after = self._digests(structure.weights(trainer.model))
        if trainer.rank == 0:
            with (trainer.run_dir / FILE).open("a") as file:
                file.write(json.dumps({"step": trainer.state.step, **self._note, "after": after}) + "\n")

    def _digests(self, values: Mapping[str, Any]) -> dict[str, str]:
        found = digests({key: value for key, value in values.items() if value is not None})
        return found if self._named else digests({"the model": sorted(found.values())})
