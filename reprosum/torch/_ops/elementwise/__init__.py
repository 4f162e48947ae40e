"""Rules that compute each element by itself."""
