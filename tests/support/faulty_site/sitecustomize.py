"""On the PYTHONPATH, this brings `disk_faults` into every Python that starts."""

import os
import runpy

runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "disk_faults.py"))["install"]()
