"""sum and matmul of SciPy's and torch's sparse arrays. Each stored entry is a term of its own."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from reprosum._api import arguments
from reprosum._api.arguments import Axis
from reprosum._api.scatters import scatter, segment_csr
from reprosum._jobs.dtypes import Array
from reprosum._libraries import ndarrays, portable
from reprosum._libraries.choice import is_tensor, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType
from reprosum.cpu import backend as cpu

Matmul = Callable[..., Any]
# About this many factors are gathered at a time.
_TILE = 1 << 21


def is_sparse(x: OwnArray) -> bool:
    """Say whether x is sparse. Every sum and matmul asks, so the usual answers come first."""
    if type(x) is np.ndarray:
        return False
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        return x.layout is not torch.strided and not (x.is_nested or x.is_mkldnn)
    return hasattr(x, "tocoo")


def _entries(x: OwnArray, name: str) -> tuple[list[Any], Any]:
    """Return the coordinates, on the host, and the values."""
    if is_tensor(x):
        from reprosum._libraries.torch.sparse import entries

        coordinates, values = entries(x)
        return list(portable.to_host(coordinates, name)), values
    listed = x.tocoo()
    return [each.astype(np.int64) for each in listed.coords], ndarrays.operand(listed.data, name)


def total(
    x: OwnArray, axis: Axis, dim: Axis, keep: bool, dtype: OwnDType, fold: int | None
) -> OwnArray:
    coordinates, values = _entries(x, "x")
    library = library_of(values)
    axes, shape = arguments.reduction(library, x, axis, dim, keep)
    kept = {at: size for at, size in enumerate(x.shape) if at not in axes}
    cells = np.zeros(len(values), np.int64)
    for at, size in kept.items():
        cells = cells * size + coordinates[at]
    result = arguments.sum_dtype(library, values, dtype)
    out = scatter(values, cells, 0, math.prod(kept.values()), dtype=result, fold=fold)
    return portable.scalar_if_0d(out.reshape([*kept.values()] if shape is None else shape))


def sum_duplicates(matrix: Any) -> Any:
    """Return a SciPy sparse array in which each position is stored once, with its exact sum.

    The result has the same class and dtype, with sorted indices. Sums of zero stay stored, and
    the argument is not changed. Call it before `tocsr()`, which adds duplicates in their order.

    >>> import scipy.sparse
    >>> listed = scipy.sparse.coo_array(([1e16, 1.0, -1e16], ([0, 0, 0], [1, 1, 1])))
    >>> reprosum.sum_duplicates(listed).toarray()
    array([[0., 1.]])
    """
    if is_tensor(matrix) or not is_sparse(matrix):
        raise TypeError(
            f"matrix is a {type(matrix).__name__}, but must be one of SciPy's sparse arrays"
        )
    listed = matrix.tocoo()
    coordinates, values = listed.coords, ndarrays.operand(listed.data, "matrix")
    if 0 < math.prod(listed.shape) < 2**63:
        order = np.ravel_multi_index(coordinates, listed.shape).argsort()
    else:
        order = np.lexsort(coordinates[::-1])
    coordinates = [each[order] for each in coordinates]
    is_first = np.ones(len(order) + 1, bool)
    is_first[1:-1] = np.any([each[1:] != each[:-1] for each in coordinates], 0)
    (offsets,) = is_first.nonzero()
    sums = segment_csr(values[order], offsets, dtype=values.dtype)
    out = type(listed)((sums, tuple(each[offsets[:-1]] for each in coordinates)), listed.shape)
    out.has_canonical_format = True
    return out.tobsr(matrix.blocksize) if matrix.format == "bsr" else out.asformat(matrix.format)


def by_entries(
    matmul: Matmul,
    rows: Array,
    sources: Array,
    values: OwnArray,
    dense: OwnArray,
    count: int,
    dtype: OwnDType,
) -> OwnArray:
    """Add values[i] * dense[sources[i]] to row rows[i]. Rows of one length make one batch."""
    lengths, order = np.bincount(rows, minlength=count), np.argsort(rows, kind="stable")
    starts, by_length = lengths.cumsum() - lengths, np.argsort(lengths, kind="stable")
    sizes, firsts = np.unique(lengths[by_length], return_index=True)
    results = [matmul(values[:0].reshape(0, 1, 1), dense[:0, None], dtype=dtype)]
    for size, members in zip(sizes.tolist(), np.split(by_length, firsts[1:]), strict=False):
        step = max(_TILE // max(size * dense.shape[1], 1), 1)
        for first in range(0, len(members), step):
            at = order[starts[members[first : first + step], None] + np.arange(size)]
            ours, theirs = (portable.beside(x, dense, "b") for x in (at, sources[at]))
            results.append(matmul(values[ours][:, None], dense[theirs], dtype=dtype))
    joined = portable.module_of(dense).concatenate(results)
    return joined[portable.beside(np.argsort(by_length), dense, "b"), 0]


def _by_kernel(matmul: Matmul, a: OwnArray, x: OwnArray, dtype: OwnDType) -> Any:
    """Return a matrix of SciPy's times a real vector, or None for anything else."""
    if is_tensor(x) or x.shape[1] != 1 or not a.dtype.kind == x.dtype.kind == "f" or not a.nnz:
        return None
    library = library_of(x)
    common = library.promote(library.dtype_of(a), library.dtype_of(x))
    out = np.empty(a.shape[0], arguments.result_dtype(library, common, "the product", dtype, False))
    if out.dtype.kind == "c":
        return None
    a = a if a.format in ("csr", "csc") else a.tocoo(copy=False)
    indices = a.coords if a.format == "coo" else (a.indices, a.indptr)
    first, second = (np.ascontiguousarray(y, np.result_type(*indices)) for y in indices)
    values, vector = (np.ascontiguousarray(y, common) for y in (a.data, x[:, 0]))
    wanted = {"csr": len(out) + 1, "csc": len(vector) + 1, "coo": len(values)}[a.format]
    if len(second) != wanted or len(first) != len(values):
        return None
    if a.format == "csr":
        left_open = cpu.multiply_compressed(values, first, second, vector, out)
    else:
        given = values[: a.nnz], first, second, vector, out
        left_open = cpu.multiply_listed(*given, a.format == "csc")
    if left_open is None:
        raise IndexError(f"a has an index that lies outside its shape, {a.shape}")
    if left_open:
        (rows,) = (is_open := cpu.open_outputs(out)).nonzero()
        (which, sources), values = _entries(a[rows] if a.format == "csr" else a, "a")
        if a.format != "csr":
            (kept,) = is_open[which].nonzero()
            which, sources, values = np.searchsorted(rows, which[kept]), sources[kept], values[kept]
        out[rows] = by_entries(matmul, which, sources, values, x, len(rows), out.dtype)[:, 0]
    return out[:, None]


def _sparse_times_dense(
    matmul: Matmul, a: OwnArray, b: OwnArray, is_turned: bool, dtype: OwnDType
) -> OwnArray:
    """Return a @ b, or a.T @ b if is_turned, for a sparse a and a 2-D b."""
    if (
        a.ndim == 2
        and (out := _by_kernel(matmul, a.T if is_turned and not is_tensor(a) else a, b, dtype))
        is not None
    ):
        return out
    coordinates, values = _entries(a, "b" if is_turned else "a")
    if a.ndim == 1:
        rows, sources, count = np.zeros_like(coordinates[0]), coordinates[0], 1
    else:
        rows, sources, count = (
            coordinates[is_turned],
            coordinates[not is_turned],
            a.shape[is_turned],
        )
    if not is_tensor(b):
        return by_entries(matmul, rows, sources, values, b, count, dtype)
    from reprosum._libraries.torch.sparse import SparseProduct

    multiply = functools.partial(by_entries, matmul)
    return SparseProduct.apply(
        multiply, rows, sources, portable.beside(values, b, "a"), b, count, dtype
    )


def product(matmul: Matmul, a: OwnArray, b: OwnArray, dtype: OwnDType) -> OwnArray:
    """Return the dense product of two factors, one of them sparse, of one or two dimensions."""
    if is_sparse(a) and is_sparse(b):
        raise TypeError("a and b are both sparse, but one of them must be dense")
    sparse, is_turned = (b, True) if is_sparse(b) else (a, False)
    dense, name = (a, "a") if is_turned else (b, "b")
    dense = (
        portable.beside(dense, sparse, name) if is_tensor(sparse) else portable.checked(dense, name)
    )
    a, b = (dense, sparse) if is_turned else (sparse, dense)
    is_sound = 1 <= a.ndim <= 2 and 1 <= b.ndim <= 2 and a.shape[-1] == b.shape[0]
    if not is_sound:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}, but beside a sparse "
            "factor both must be 1-D or 2-D, with equal inner sizes"
        )
    dense = dense[:, None] if dense.ndim == 1 else dense.T if is_turned else dense
    out = _sparse_times_dense(matmul, sparse, dense, is_turned, dtype)
    return portable.scalar_if_0d(
        (out.T if is_turned else out).reshape((*a.shape[:-1], *b.shape[1:]))
    )
