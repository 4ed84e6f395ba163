"""Ranks, and the strategies that spread a model over them."""
