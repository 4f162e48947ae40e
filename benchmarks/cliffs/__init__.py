"""Looks for the worst cases: ops, sizes and kinds of data that cost far more than they should."""
