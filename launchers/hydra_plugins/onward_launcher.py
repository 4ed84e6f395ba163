"""Hands each batch of a Hydra sweeper to Onward. Every Hydra program imports this, so it stays light."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher


class OnwardLauncher(Launcher):
    """Holds Hydra's task function and callbacks for one sweep."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        # Onward's task function takes a whole batch, and gives each run's best `eval.metric`.
        self._train = task_function
        self._callbacks = hydra_context.callbacks
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        returns = []
        for overrides, (folder, best) in zip(job_overrides, self._train(job_overrides), strict=True):
            result = JobReturn(overrides=overrides, working_dir=folder, status=JobStatus.COMPLETED)
            result.return_value = best
            returns.append(result)
            self._callbacks.on_job_end(config=self._config, job_return=result)
        return returns
