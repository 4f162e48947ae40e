"""Sums and dot products, on each rung of the ladder."""
