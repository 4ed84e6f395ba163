"""The model on its device and ranks, and its state."""
