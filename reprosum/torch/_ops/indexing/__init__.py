"""Rules that write or add through an index."""
