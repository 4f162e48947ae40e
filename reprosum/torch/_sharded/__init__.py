"""DTensor in the mode. Importing any of this but `presence` imports DTensor, which is slow."""
