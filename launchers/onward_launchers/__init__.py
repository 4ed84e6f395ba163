"""Starts runs on this machine or on SLURM, through submitit, from a frozen copy of the code."""
