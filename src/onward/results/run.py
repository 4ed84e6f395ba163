"""`onward.Run`: a run's results, for a notebook or a script. Only its weights and its model import torch."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from onward.checkpoint import result
from onward.errors import InputError
from onward.results.checkpoint_source import CheckpointSource
from onward.run import directory, journal, status
from onward.run.checkpoints import Checkpoint, DamagedError, is_checkpoint
from onward.search import ranking
from onward.search.sweep import Sweep

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]
    from torch import nn

    from onward.results.base import Base

T = TypeVar("T")

_TRIES = 5


class Run:
    """A run directory, read afresh at each call and never changed. It may be read-only, moved or still training.

    `path` may also be one checkpoint's folder, for `weights` and `model`. A sweep's stands for its winner.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._run = directory.Run(result.unwrapped(path))
        self.path = self._run.path
        if not (is_checkpoint(self.path) or self._run.exists() or directory.find_runs(self.path)):
            raise InputError(f"{path} is not a run or a sweep. `onward status` lists the runs.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def status(self) -> str:
        """`queued`, `running`, `paused`, `finished`, `pruned`, `failed` or `lost`, as `onward status` has it."""
        return status.read(self._one_run())

    @property
    def config(self) -> dict[str, Any]:
        """The run's config as nested dicts. A value from the environment stays `${oc.env:NAME}`."""
        return (self._run if is_checkpoint(self.path) else self._one_run()).config()

    @property
    def step(self) -> int:
        """That of the run's result, which `weights` and `model` give by default."""
        return self._reading("best", lambda trained: trained.checkpoint.step)

    def metrics(self) -> "pd.DataFrame":
        """A row for each step, and a column for each metric. For a sweep, a row for each run, best first."""
        import pandas as pd

        if not (self._run.exists() or is_checkpoint(self.path)):
            return pd.DataFrame(self._table()).set_index("run")
        columns: dict[str, dict[int, float]] = {}
        for record, _ in journal.read(self._one_run().journal):
            for name, value in record["metrics"].items():
                columns.setdefault(name, {})[record["step"]] = value
        return pd.DataFrame(columns, dtype=float).sort_index().rename_axis("step")

    def weights(self, checkpoint: str | int = "best") -> dict[str, Any]:
        """The `state_dict` that was scored, on the CPU: the averaged weights, where a hook has `eval_weights`.

        `checkpoint` is `best`, `latest` or a step. Until there is a score, the best is the latest.
        """
        from onward.checkpoint.reader import CheckpointReader

        def read(trained: CheckpointSource) -> dict[str, Any]:
            with CheckpointReader(trained.checkpoint) as reader:
                return dict(reader.scored_weights())

        return self._reading(checkpoint, read)

    def model(self, checkpoint: str | int = "best") -> "nn.Module":
        """The model with those weights, on the CPU and in eval mode. Its code is the one that trained it."""
        from onward.results.loading import SavedJob

        def build(trained: CheckpointSource) -> "nn.Module":
            code = trained.code()  # here, where "" in sys.path is still the caller's folder
            with ExitStack() as cleanup:
                cleanup.callback(os.chdir, Path.cwd())
                os.chdir(trained.run.launch_dir() if trained.run else ".")
                cleanup.enter_context(code.active())
                return SavedJob(trained.checkpoint).load_model()

        return self._reading(checkpoint, build)

    def tokenizer(self, checkpoint: str | int = "best") -> Any:
        """The one that a recipe's data saved, with `encode` and `decode`, or else None."""
        from onward.results.loading import SavedJob

        return self._reading(checkpoint, lambda trained: SavedJob(trained.checkpoint).tokenizer)

    def as_base(self) -> "Base":
        """What `model.name=RUN` reads: the result of a finished run of a Hugging Face model."""
        from onward.results.base import Base

        return Base(self.path)

    def _one_run(self) -> directory.Run:
        if is_checkpoint(self.path):
            raise InputError(
                f"{self.path} is one checkpoint, which has only weights and a config. Name its run."
            )
        if Sweep(self.path).exists():
            return result.run_of(self.path)
        if not self._run.exists() and (rows := self._table()):
            raise InputError(
                f"{self.path} holds several runs. metrics() is their table; the best is {rows[0]['dir']}."
            )
        return self._run

    def _reading(self, which: str | int, read: Callable[[CheckpointSource], T]) -> T:
        """A run that is training may prune the checkpoint while it is read. Then it has a newer one."""
        for _ in range(_TRIES):
            before = self._saved()
            try:
                return read(CheckpointSource.open(self.path, None if which == "best" else str(which)))
            except (DamagedError, FileNotFoundError):
                if self._saved() == before:
                    raise
        raise InputError(
            f"{self.path} replaces its checkpoints faster than they can be read. Pause it first."
        )

    def _saved(self) -> list[Checkpoint]:
        return [] if is_checkpoint(self.path) else self._one_run().checkpoints.all()

    def _table(self) -> list[dict[str, Any]]:
        runs = directory.find_runs(self.path)
        queue = status.Queue()
        rows = []
        for folder in dict.fromkeys(run.path.parent for run in runs):
            records = {run.path.name: run.read() for run in runs if run.path.parent == folder}
            for entry in ranking.entries_of(ranking.rank(Sweep(folder), records)):
                best = entry.record.best or {}
                newest = journal.last(entry.run.journal)["metrics"]
                rows.append(
                    {
                        "run": str(entry.run.path.relative_to(self.path)),
                        "status": status.read(entry.run, entry.record, queue),
                        "step": entry.record.step,
                        **entry.varying,
                        "metric": best.get("metric"),
                        "best": entry.score,
                        "best_step": best.get("step"),
                        "last": entry.last,
                        **{name: value for name, value in newest.items() if name.startswith("test/")},
                        "dir": str(entry.run.path),
                    }
                )
        return rows
