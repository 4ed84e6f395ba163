"""The built-in launchers: the foreground and the queue of this machine, and SLURM, through submitit."""
