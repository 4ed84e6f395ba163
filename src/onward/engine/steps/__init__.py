"""What is done with a batch: an update, or an evaluation."""
