"""Copies run directories to trackers, of which MLflow is one. Imports no torch.

`tracker.py` has the protocol, and `copier.py` the one pass that drives it: live from a side process, or in a sync.
"""

import sys
from pathlib import Path

# Where a process of ours starts, since `-m` searches its working directory first: this Onward's home.
HOME = Path(__file__).parents[2]
# Starts the process that makes a checkpoint into a model's folder.
PACKAGER = (sys.executable, "-m", "onward.job.packaging")
