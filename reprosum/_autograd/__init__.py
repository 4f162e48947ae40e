"""The functions as torch ops. Each op's gradient is its adjoint op, so every order is exact."""
