"""How trace() sees each op, hashes its tensors and finds its place."""
