"""torch_scatter's functions, with results and gradients that do not depend on the order of terms.

They have its names, arguments and defaults, and TorchScript can compile them.
"""

import sys as _sys

import torch
from torch import Tensor

from reprosum.torch_scatter import _work

__version__ = "2.1.2"  # of the interface, for packages that check it
__all__ = [
    "broadcast",
    "gather_coo",
    "gather_csr",
    "install",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


def install() -> None:
    """Make `import torch_scatter` find this module. Call it before the packages that import it."""
    ours = _sys.modules[__name__]
    if _sys.modules.setdefault("torch_scatter", ours) is not ours:
        raise RuntimeError("another torch_scatter has been imported already; call install() first")
    for name in "composite", "utils", "scatter", "segment_coo", "segment_csr":
        _sys.modules[f"torch_scatter.{name}"] = ours


def _call(
    name: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    flag: bool,
) -> list[Tensor]:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch.ops.reprosum_scatter.call(name, src, index, dim, out, size, flag)  # type: ignore[no-any-return]
    else:
        return _work.call(name, src, index, dim, out, size, flag)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the elements of `src` that share an index along `dim`. The index broadcasts."""
    return _call("scatter " + reduce, src, index, dim, out, dim_size, True)[0]


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each cell's exact sum."""
    return _call("scatter sum", src, index, dim, out, dim_size, True)[0]


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each cell's exact mean."""
    return _call("scatter mean", src, index, dim, out, dim_size, True)[0]


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Return each cell's product."""
    return _call("scatter mul", src, index, dim, out, dim_size, True)[0]


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each cell's minimum, and the first position that has it."""
    results = _call("scatter min", src, index, dim, out, dim_size, True)
    return results[0], results[1]


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each cell's maximum, and the first position that has it."""
    results = _call("scatter max", src, index, dim, out, dim_size, True)
    return results[0], results[1]


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Do as `scatter` along the last axis of the index."""
    return _call("coo " + reduce, src, index, index.dim() - 1, out, dim_size, False)[0]


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Return each segment's exact sum."""
    return _call("coo sum", src, index, index.dim() - 1, out, dim_size, False)[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Return each segment's exact mean."""
    return _call("coo mean", src, index, index.dim() - 1, out, dim_size, False)[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's minimum, and the first position that has it."""
    results = _call("coo min", src, index, index.dim() - 1, out, dim_size, False)
    return results[0], results[1]


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's maximum, and the first position that has it."""
    results = _call("coo max", src, index, index.dim() - 1, out, dim_size, False)
    return results[0], results[1]


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each run between two offsets, along the last axis of `indptr`."""
    return _call("csr " + reduce, src, indptr, 0, out, None, False)[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Return each segment's exact sum."""
    return _call("csr sum", src, indptr, 0, out, None, False)[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Return each segment's exact mean."""
    return _call("csr mean", src, indptr, 0, out, None, False)[0]


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's minimum, and the first position that has it."""
    results = _call("csr min", src, indptr, 0, out, None, False)
    return results[0], results[1]


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each segment's maximum, and the first position that has it."""
    results = _call("csr max", src, indptr, 0, out, None, False)
    return results[0], results[1]


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Give each position its segment's value. The gradient is an exact sum."""
    return _call("gather coo", src, index, 0, out, None, False)[0]


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Do as `gather_coo`, for offsets."""
    return _call("gather csr", src, indptr, 0, out, None, False)[0]


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Return each cell's standard deviation, or 0 if it has too few terms."""
    return _call("composite std", src, index, dim, out, dim_size, unbiased)[0]


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Return each cell's log of a sum of exponentials. No `eps` is needed, so it is ignored."""
    return _call("composite logsumexp", src, index, dim, out, dim_size, False)[0]


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """Return the softmax of each element among those of its cell."""
    return _call("composite softmax", src, index, dim, None, dim_size, False)[0]


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Return the logarithm of `scatter_softmax`. No `eps` is needed, so it is ignored."""
    return _call("composite log_softmax", src, index, dim, None, dim_size, False)[0]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand an index to the shape of `other`, as `scatter` does."""
    shape = [1] * (dim % other.dim() if src.dim() == 1 else 0) + list(src.shape)
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand_as(other)


scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr
composite = utils = _sys.modules[__name__]
