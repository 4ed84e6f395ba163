# A SLURM cluster. `onward train --cfg job` shows the other launcher keys.
kind: slurm
