"""What is reported: the journal, the console and the best score."""
