"""What a run counts, measures and shows."""
