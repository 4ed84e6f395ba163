#!/bin/bash
# One run, submitted by hand from the project's folder, with the environment active:
#
#   sbatch slurm/train.sbatch lr=3e-4
#   sbatch --nodes=2 --ntasks-per-node=4 --gres=gpu:4 --cpus-per-task=8 --mem=128G slurm/train.sbatch experiment=mine
#
# The run is runs/slurm/job_<id> unless you add run.dir=..., so a requeue resumes it. Each task is one rank.
# Unlike launcher=slurm, this runs the code as it is when each attempt starts, and after a rank is killed
# it does not try again.
#
#SBATCH --job-name=onward
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR2@180
#SBATCH --requeue
#SBATCH --open-mode=append

run=${ONWARD_RUNS:-runs}/slurm/job_$SLURM_JOB_ID
for argument; do
  [[ $argument == run.dir=* ]] && run=${argument#run.dir=}
done

# SLURM's signals are for the ranks. This script has to outlive them.
trap : TERM USR1 USR2

# A pause ends every rank with 128+N. --wait leaves rank 0 time to finish, and still ends a job that lost a rank.
srun --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  onward train "run.dir=$run" "$@"
code=$?

# `onward stop` leaves .stop behind.
if grep -q '^ "status": "paused"' "$run/run.json" && [[ ! -e $run/.stop ]]; then
  if scontrol show job "$SLURM_JOB_ID" | grep -q Reason=TimeLimit; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    # `Incomplete` leaves alone a job that was cancelled, or that SLURM has requeued already.
    scontrol requeue Incomplete "$SLURM_JOB_ID"
  fi
fi
exit $code
