"""The training, evaluation and prediction steps."""
