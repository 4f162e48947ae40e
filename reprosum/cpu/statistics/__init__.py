"""Running sums, variances and norms."""
