"""Exact sums over tensors and over ranks, held unrounded until they are asked for."""
