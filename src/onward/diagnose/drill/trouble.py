"""The hook that makes a drilled job use each recovery that its settings allow, once."""

from typing import Any

import torch

from onward.run.directory import Run
from onward.train.trainer import Hook, Trainer, engine_of


class Trouble(Hook):
    """After `step` updates, batches count as spikes until the job has recovered, and rank 0 runs out of memory."""

    self_contained = True

    def __init__(self, step: int, action: str) -> None:
        self._step = step
        self._action = action

    def before_fit(self, trainer: Trainer) -> None:
        if self._action != "warn":
            self._add_spikes(trainer)
        if engine_of(trainer).sizes.auto and trainer.rank == 0:
            self._run_out_of_memory(trainer)

    def _add_spikes(self, trainer: Trainer) -> None:
        spikes = engine_of(trainer).spikes
        judge = spikes.detector.judge

        def judging(loss: float, norm: float) -> str | None:
            recovered = spikes.just_rolled_back() if spikes.rolls_back else bool(spikes.counts())
            return (
                "the drill's sake"
                if trainer.state.step == self._step and not recovered
                else judge(loss, norm)
            )

        spikes.detector.judge = judging  # type: ignore[method-assign]

    def _run_out_of_memory(self, trainer: Trainer) -> None:
        engine = engine_of(trainer)
        backward = engine.strategy.backward
        run = Run(trainer.run_dir)

        def failing(*arguments: Any, **named: Any) -> None:
            backward(*arguments, **named)
            if (
                trainer.state.step == self._step
                and engine.batching.micro_batch_size > 1
                and not run.read().shrinks
            ):
                raise torch.OutOfMemoryError("Out of memory, for the drill's sake.")

        engine.strategy.backward = failing  # type: ignore[method-assign]
