"""The narrow steps of the mode's factorisations, on batches of contiguous float64 matrices.

Each makes a fixed sequence of IEEE operations, whose bits are frozen.
"""
