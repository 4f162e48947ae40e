"""Recipes of the torch mode, with their steps fused. Each gives the bits of the separate steps."""
