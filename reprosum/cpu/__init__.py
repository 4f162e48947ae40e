"""The CPU back end: Numba kernels and the threads that run them. Nothing here is public."""
