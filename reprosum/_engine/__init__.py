"""Turns a call on NumPy views into the back end's passes. Arguments arrive already checked."""
