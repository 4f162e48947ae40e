"""The rules of reproducible(). Importing a module enters its own in the table."""

from reprosum.torch._ops import (  # noqa: F401
    arithmetic,
    convolution,
    embeddings,
    grids,
    interpolation,
    losses,
    ordering,
    pooling,
    products,
    reductions,
    scatters,
    sparse,
)
