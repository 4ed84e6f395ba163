"""The adapter to submitit. No other file imports it, or relies on its private parts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from onward import signals


class RefusedError(Exception):
    """Holds what sbatch said."""


class _SlurmExecutor(submitit.SlurmExecutor):
    """Takes a command in place of a pickled function, since a job is a command and a directory."""

    def __init__(self, folder: str, parameters: dict[str, Any]) -> None:
        super().__init__(folder)
        self.parameters.update(parameters, stderr_to_stdout=True, use_srun=False, job_name=None, wckey=None)
        self.cluster: str | None = None

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        if named := re.search(r"job \d+ on cluster (\S+)", os.fsdecode(string)):
            self.cluster = named[1]
        return super()._get_job_id_from_submission_command(string)

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no SLURM


def batch_script(command: str, parameters: dict[str, Any]) -> str:
    return _SlurmExecutor(os.devnull, parameters)._make_submission_file_text(command, "")


def sbatch(command: str, parameters: dict[str, Any], folder: Path) -> tuple[str, str | None]:
    """Submit the batch script from `folder`. Returns its job's id, and its cluster if sbatch names one."""
    # submitit prints the error that it raises.
    with TemporaryDirectory(prefix="onward-") as scratch, redirect_stderr(StringIO()):
        try:
            with _starting(folder):
                executor = _SlurmExecutor(scratch, parameters)
                return executor._submit_command(command).job_id, executor.cluster
        except (FailedJobError, FailedSubmissionError) as error:
            raise RefusedError(str(error)) from error


@contextmanager
def _starting(folder: Path) -> Iterator[None]:
    """Processes started inside get this folder, which submitit does not take."""
    here = os.getcwd()
    try:
        os.chdir(folder)
        with signals.blocked():  # a Ctrl-C that killed sbatch could leave a job whose id nobody knows
            yield
    finally:
        os.chdir(here)
