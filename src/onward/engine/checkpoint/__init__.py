"""State on its way to and from files."""
