"""Checks of a site and of a job."""
