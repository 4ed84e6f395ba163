"""What is known of the user's model, and what is done to it."""
