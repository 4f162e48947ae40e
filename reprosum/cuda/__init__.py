"""The CUDA back end: Numba-CUDA kernels over addresses, and the driver calls that run them."""

try:
    import cuda.bindings  # noqa: F401
    import numba_cuda  # noqa: F401
except ImportError as error:
    raise ImportError(
        "an array on a GPU needs numba-cuda: install reprosum[cuda], which follows torch's "
        "version of CUDA, or else reprosum[cu12] or reprosum[cu13]"
    ) from error
