"""Tensors. Each op's gradient is its adjoint op, so that every order is exact."""
