"""Looks for results of the mode that depend on what they should not, in torch's own samples."""
