"""What it takes to write, compile and run a kernel."""
