"""A run's directory. Imports no torch."""
