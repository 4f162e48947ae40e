"""Random hard cases against the oracle, far more than the tests have time for."""
