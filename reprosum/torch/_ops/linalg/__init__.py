"""Linear algebra of real matrices: float64 steps in narrow panels, and exact products between."""

from reprosum.torch._ops.linalg import exponential, lu, qr, spectra, triangles  # noqa: F401
