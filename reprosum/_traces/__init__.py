"""Trace files, and their comparison. Neither needs torch."""
