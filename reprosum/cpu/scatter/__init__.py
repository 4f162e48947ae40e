"""Scatters and segments."""
