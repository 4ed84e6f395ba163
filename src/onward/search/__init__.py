"""A sweep's settings, rungs and ranking."""
