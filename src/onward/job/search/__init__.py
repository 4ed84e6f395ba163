"""What a sweep tries: its settings, their cost, the rounds of a search, and runs that are added later."""
