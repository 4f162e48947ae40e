"""The public functions: their documentation, their checks and the choice of array library."""
