"""One adapter for each array library. protocol.py says what an adapter supplies."""
