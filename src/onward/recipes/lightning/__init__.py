"""Trains Lightning modules and data modules as they are."""
