"""The processes that are started with a path: a rank, and the packager of a model."""
