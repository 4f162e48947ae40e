"""Loads samples so that none depends on the part, the worker or the rank that it falls to."""
