"""What a user's Python code depends on, for a key. None of it is run to find that out."""
