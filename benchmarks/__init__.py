"""Races reprosum against NumPy and torch. Run with `make bench`."""
