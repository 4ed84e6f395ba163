"""The run directory: its record, lock, journal and checkpoint files. Imports no torch."""
