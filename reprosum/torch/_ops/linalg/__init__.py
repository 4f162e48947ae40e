"""Rules for matrix products, factorisations and Fourier transforms."""
