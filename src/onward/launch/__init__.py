"""From a command line to running jobs."""
