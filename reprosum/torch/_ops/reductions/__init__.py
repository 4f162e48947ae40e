"""Rules for sums, products, statistics and selections along axes."""
