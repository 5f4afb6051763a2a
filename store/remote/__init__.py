"""A cache that a team shares: an object store, or a folder, that holds only immutable files."""
