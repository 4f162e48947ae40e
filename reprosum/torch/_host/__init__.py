"""What we need of torch and of Python's runtime: dispatch keys, threads, interrupts and patches."""
