"""A checkpoint as a model that MLflow can load anywhere."""

import sys

# What a mirror is handed, to start the process that makes one.
COMMAND = (sys.executable, "-m", __name__)
