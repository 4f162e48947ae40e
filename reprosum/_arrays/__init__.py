"""One small adapter an array library: what it accepts, its dtypes, and NumPy views of it."""
