"""Scores and predictions of a checkpoint, on any split."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward import signals
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.reader import CheckpointReader
from onward.data.dataset import Data, Split, is_stream
from onward.data.fingerprint import Fingerprint
from onward.data.splits import choose_splits, named_sets
from onward.errors import InputError, abridge
from onward.metrics.console import Console
from onward.model import structure
from onward.parallel import ranks
from onward.run import predictions, upgrade
from onward.run.checkpoints import Checkpoint
from onward.train.steps.evaluate import EvalStep, OnBatch, batching_of
from onward.train.steps.predict import PredictStep

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Results:
    """Owns the use of a model that is not training. Every rank must make each call."""

    data: Data
    eval_step: EvalStep
    checkpointer: Checkpointer
    console: Console

    def __post_init__(self) -> None:
        self._mesh = self.eval_step.runner.mesh

    @contextmanager
    def at(self, checkpoint: Checkpoint, current: Checkpoint) -> Iterator[None]:
        """Inside, model and task are those of `checkpoint`. Afterwards they are `current`'s again."""
        averaged = self._load(checkpoint)
        own = self.eval_step
        self.eval_step = replace(own, eval_weights=lambda: averaged)
        try:
            yield
        except Exception:
            if self._mesh.ranks.size == 1:  # a rank cannot load alone
                self._load(current)
            raise
        finally:
            self.eval_step = own
        self._load(current)

    def _load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns the weights that stand in to be scored."""
        return self.checkpointer.load_scored(checkpoint, structure.weights(self.eval_step.runner.model))

    def evaluate(self, split: str, on_batch: OnBatch | None = None) -> dict[str, float] | None:
        """The metrics, named after `split`, or None if a signal came."""
        step = replace(self.eval_step, splits=choose_splits(self.data, split, self._mesh))
        if split.partition("/")[0] == "test":
            if step.max_batches:
                log.info("Scoring the whole test set: eval.batches shortens only validation.")
            step = replace(step, max_batches=None)
        for each in step.splits if step.max_batches else ():
            self._warn_if_limited(each)
        return step.evaluate(on_batch or self.console.evaluating)

    def scores_otherwise(self, checkpoint: Checkpoint, on_batch: OnBatch) -> bool:
        """Whether validation now gives its weights another score than they got, by more than rounding."""
        score = (self.eval_step.evaluate(on_batch) or {}).get(checkpoint.metric)
        return score is not None and not math.isclose(score, checkpoint.score or 0.0, rel_tol=1e-3)

    def _warn_if_limited(self, split: Split) -> None:
        limit = self.eval_step.max_batches
        samples = (limit or math.inf) * batching_of(split, self.eval_step.batching).batch_size
        if is_stream(split.dataset) or samples < len(split.dataset):
            whole = "" if is_stream(split.dataset) else f" of {len(split.dataset):,}"
            log.warning(
                f"eval.batches={limit} limits {split.name} to its first {samples:,}{whole} samples. "
                "eval.batches=null scores them all."
            )

    def predict(
        self, split: str | None, out: Path | None, source: Path | None = None, *, widen: bool = False
    ) -> list[dict[str, Any]]:
        """The rows, or none if they go to the file `out`. After a signal they are not whole."""
        data = self.data.predict() if self.data.predict and not split else self.data
        name = split or ("val" if data.test is None and data.val is not None else "test")
        splits = choose_splits(data, name, self._mesh)
        step = PredictStep(self.eval_step, Split("train", self.data.train, self.data.collate), widen=widen)
        with closing(step.columns(splits, self.console.predicting)) as batches, closing(self.console):
            if out is None:
                return [row for columns in batches for row in predictions.rows(columns)]
            if self._mesh.ranks.rank:
                for _ in batches:
                    pass
                return []
            count = predictions.write(out, batches, source)
        if not signals.pending():
            log.info(f"Wrote {count:,} rows of {name if data is self.data else 'predict'} to {out}.")
        return []


def changes_in(data: Data, split: str, reader: CheckpointReader) -> list[str]:
    """How the sets of `split` differ from the checkpoint's. Every rank must call."""
    return Fingerprint(named_sets(data, split), ranks.join()).differences(reader.fingerprints())


def require_same_data(data: Data, split: str, checkpoint: Checkpoint) -> None:
    """A set that has changed would give another score than the run's, and may hold what it trained on."""
    with CheckpointReader(checkpoint) as reader:
        changes = changes_in(data, split, reader)
    if changes and upgrade.read_language_otherwise(checkpoint):
        log.warning(upgrade.READ_ANEW)
    elif changes:
        raise InputError(
            f"The data has changed since the run: {abridge(changes, 3)}. Restore it. To score it as it is now, "
            "name it, as in data.path=... or data=..."
        )
