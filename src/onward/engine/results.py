"""Scores and predictions of a checkpoint, on any split."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward import signals
from onward.engine.core.mesh import Mesh
from onward.engine.data.dataset import Data, Split, is_stream
from onward.engine.data.splits import choose_splits
from onward.engine.metrics.console import Console
from onward.engine.steps.evaluate import EvalStep, OnBatch
from onward.engine.steps.predict import PredictStep
from onward.runs import predictions
from onward.runs.checkpoints import Checkpoint

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Results:
    """Owns the use of a model that is not training. Every rank must make each call."""

    data: Data
    eval_step: EvalStep
    mesh: Mesh
    console: Console
    # Loads model and task. Returns the weights that stand in to be scored.
    load: Callable[[Checkpoint], dict[str, Any]]

    @contextmanager
    def at(self, checkpoint: Checkpoint, current: Checkpoint) -> Iterator[None]:
        """Inside, model and task are those of `checkpoint`. Afterwards they are `current`'s again."""
        averaged = self.load(checkpoint)
        own = self.eval_step
        self.eval_step = replace(own, eval_weights=lambda: averaged)
        try:
            yield
        except Exception:
            if self.mesh.ranks.size == 1:  # a rank cannot load alone
                self.load(current)
            raise
        finally:
            self.eval_step = own
        self.load(current)

    def evaluate(self, split: str, on_batch: OnBatch | None = None) -> dict[str, float] | None:
        """The metrics, named after `split`, or None if a signal came."""
        step = replace(self.eval_step, splits=choose_splits(self.data, split, self.mesh))
        for each in step.splits:
            self._warn_if_limited(each)
        return step.evaluate(on_batch or self.console.evaluating)

    def _warn_if_limited(self, split: Split) -> None:
        limit = self.eval_step.max_batches
        samples = (limit or math.inf) * self.eval_step.batching.batch_size
        if limit and (is_stream(split.dataset) or samples < len(split.dataset)):
            whole = "" if is_stream(split.dataset) else f" of {len(split.dataset):,}"
            log.warning(
                f"eval.batches={limit} limits {split.name} to its first {samples:,}{whole} samples. "
                "eval.batches=null scores them all."
            )

    def predict(self, split: str | None, out: Path | None) -> list[dict[str, Any]]:
        """The rows, or none if they go to the file `out`. After a signal they are not whole."""
        name = split or ("val" if self.data.test is None and self.data.val is not None else "test")
        splits = choose_splits(self.data, name, self.mesh)
        step = PredictStep(self.eval_step, sharded=self.mesh.sharded)
        with closing(step.columns(splits, self.console.predicting)) as batches, closing(self.console):
            if out is None:
                return [row for columns in batches for row in predictions.rows(columns)]
            if self.mesh.ranks.rank:
                for _ in batches:
                    pass
                return []
            count = predictions.write(out, batches)
        if not signals.pending():
            log.info(f"Wrote {count:,} rows of {name} to {out}.")
        return []
