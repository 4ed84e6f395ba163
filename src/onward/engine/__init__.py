"""The training loop and its parts. Start at `loop.py`; `build.py` wires them together."""
