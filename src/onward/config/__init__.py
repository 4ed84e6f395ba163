"""The settings of a run, and how a command line becomes them."""
