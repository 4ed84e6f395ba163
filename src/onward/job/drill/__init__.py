"""`onward drill`: trains a short stretch of a job twice, once with interruptions, and compares the two."""
