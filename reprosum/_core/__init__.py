"""Scalar arithmetic that every back end compiles.

Nothing here allocates, raises or knows about arrays, threads or axes. Each function also runs
as plain Python. Every constant is a normal number, so that importing with flush-to-zero on
cannot change it.
"""
