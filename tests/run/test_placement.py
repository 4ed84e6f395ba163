"""Which tasks of srun are ranks. A shell named slurmstepd stands in for the daemon that starts them."""

import os
import shlex
import subprocess
import sys

import pytest

ASK = shlex.join([sys.executable, "-c", "from onward.run import placement; print(placement.own().size)"])


@pytest.mark.parametrize(
    ("task", "rank", "size"),
    [
        (f"echo {shlex.quote(ASK)} | /bin/bash --norc", 0, 1),  # srun -n8 --pty bash, and then the command
        (ASK, 0, 8),  # an srun from that shell
        (f"/bin/bash -c {shlex.quote(ASK + '; true')}", 0, 8),
        (ASK, 3, 8),
    ],
    ids=["typed", "task", "wrapped", "other"],
)
def test_a_command_typed_in_a_pty_shell_is_one_rank(task, rank, size):
    os.symlink("/bin/bash", "slurmstepd")
    variables = {"SLURM_PTY_PORT": "4000", "SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "8"}
    said = subprocess.check_output(["./slurmstepd", "-c", f"{task}; true"], env={**os.environ, **variables})
    assert int(said) == size
