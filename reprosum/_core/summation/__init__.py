"""The arithmetic of sums: bins, estimates, slices and the wide accumulator."""
