"""`onward drill`."""
