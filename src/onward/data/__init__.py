"""From the user's datasets to micro-batches."""
