"""Scripts for developers, each run by a `make` target."""
