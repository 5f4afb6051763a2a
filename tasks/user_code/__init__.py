"""What a user's Python code depends on, for a key."""
