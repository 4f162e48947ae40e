"""scatter_add, index_add, scatter, segment_csr and bincount."""

from typing import Any

from reprosum._api import arguments, usual
from reprosum._api.cells import ByCell
from reprosum._jobs.kinds import Call, Reduce
from reprosum._jobs.scatter import Scatter
from reprosum._libraries import portable
from reprosum._libraries.choice import is_tensor, lazy_library_of, library_of
from reprosum._libraries.ndarrays import is_cupy
from reprosum._libraries.protocol import Library, OwnArray, OwnDType


def _at_least_1d(x: OwnArray) -> OwnArray:
    return x if x.ndim else x[None]


def _require_1d(x: OwnArray, name: str) -> None:
    if x.ndim != 1:
        raise ValueError(f"{name} must be 1-D, but has shape {tuple(x.shape)}")


def _require_entry_a_row(
    index: OwnArray, name: str, src: OwnArray, src_name: str, dim: int
) -> None:
    _require_1d(index, name)
    if arguments.differ(index.shape[0], src.shape[dim]):
        raise ValueError(
            f"{name} has {index.shape[0]} entries, but dimension {dim} of {src_name} has size "
            f"{src.shape[dim]}"
        )


def _check_scatter_add(input: OwnArray, dim: int, index: OwnArray, src: OwnArray) -> None:
    shape = index.shape
    if 0 in shape:
        return
    for name, other in ("src", src.shape), ("input", input.shape):
        if len(other) != len(shape):
            raise ValueError(
                f"index has shape {tuple(shape)} and {name} has shape {tuple(other)}, but they "
                "need the same number of dimensions"
            )
        for axis in range(len(shape)):
            if shape[axis] > other[axis] and (name == "src" or axis != dim):
                raise ValueError(
                    f"index has shape {tuple(shape)}, which in dimension {axis} is larger than "
                    f"{name}'s, {tuple(other)}"
                )


def _check_index_add(input: OwnArray, dim: int, index: OwnArray, source: OwnArray) -> None:
    ours, theirs = tuple(source.shape), tuple(input.shape)
    if len(ours) != len(theirs) or ours[:dim] + ours[dim + 1 :] != theirs[:dim] + theirs[dim + 1 :]:
        raise ValueError(
            f"source has shape {ours} and input has shape {theirs}, but they may differ only in "
            f"dimension {dim}"
        )
    _require_entry_a_row(index, "index", source, "source", dim)


def _add(
    input: Any, index: Any, src: Any, call: Call, in_place: bool, dim: Any, alpha: Any, fold: Any
) -> OwnArray:
    library, src_name = library_of(input), "src" if call == Call.SCATTER_ADD else "source"
    if is_tensor(src) and not is_tensor(input):
        raise TypeError(
            f"input has type {type(input).__name__}, but beside a tensor it must be one"
        )
    given = library.target(input) if in_place else library.operand(input, "input")
    base, src = _at_least_1d(given), _at_least_1d(library.operand(src, src_name))
    index = _at_least_1d(library.index(index, "index", base))
    dim, dtype = arguments.one_axis(dim, given.ndim, "dim", "input"), library.dtype_of(base)
    if library.dtype_of(src) != dtype:
        raise TypeError(f"input has dtype {base.dtype}, but {src_name} has dtype {src.dtype}")
    if call == Call.SCATTER_ADD:
        _check_scatter_add(base, dim, index, src)
    else:
        _check_index_add(base, dim, index, src)
        alpha = arguments.alpha(alpha, library.kind_of(dtype))
    job = Scatter(call, dim, None, alpha, Reduce.SUM, arguments.fold(fold, library, src, dtype))
    if in_place:
        library.update(job, base, src, index)
        return input
    out = library.scatter(job, base, src, index, dtype)
    return out if given.ndim else out.reshape(())


def _are_defaults(dim: int, alpha: complex, fold: int | None) -> bool:
    return type(dim) is type(alpha) is int and dim == 0 and alpha == 1 and fold is None


def scatter_add(
    input: OwnArray, dim: int, index: OwnArray, src: OwnArray, *, fold: int | None = None
) -> OwnArray:
    """Return `torch.scatter_add(input, dim, index, src)`, with each cell exact and rounded once.

    For `dim=0` in two dimensions, `src[i, j]` is added to cell `[index[i, j], j]`. The cell's own
    value is one more term, and a cell that no index names keeps its bits.

    Args:
        input: A tensor, a CuPy array or what `np.asarray` takes; the result is of that kind.
        dim: The axis that the index addresses.
        index: Integers from 0 to `input.shape[dim] - 1`, with as many dimensions as `input`.
            It is no larger than `src`, nor, outside `dim`, than `input`.
        src: The terms, in `input`'s dtype.
        fold: K from 2 to 52 for the K-fold binned sum in place of the exact one.

    >>> reprosum.scatter_add(np.zeros(2), 0, [0, 0, 0], np.array([1e16, 1, -1e16]))
    array([1., 0.])
    """
    if fold is None and (found := usual.add(input, dim, index, src, Call.SCATTER_ADD)) is not None:
        return found
    return _add(input, index, src, Call.SCATTER_ADD, False, dim, 1, fold)


def scatter_add_(
    input: OwnArray, dim: int, index: OwnArray, src: OwnArray, *, fold: int | None = None
) -> OwnArray:
    """Do `scatter_add` in place, and return `input`. After an error it is unchanged."""
    is_flat = getattr(input, "ndim", 0) == 1
    if is_flat and _are_defaults(dim, 1, fold) and usual.add_few_rows(input, index, src):
        return input
    if fold is None and usual.add(input, dim, index, src, Call.SCATTER_ADD, True) is not None:
        return input
    return _add(input, index, src, Call.SCATTER_ADD, True, dim, 1, fold)


def index_add(
    input: OwnArray,
    dim: int,
    index: OwnArray,
    source: OwnArray,
    *,
    alpha: complex = 1,
    fold: int | None = None,
) -> OwnArray:
    """Return `torch.index_add(input, dim, index, source)`, with each cell exact and rounded once.

    Slice `i` of `alpha * source` along `dim` is added to slice `index[i]` of `input`.

    Args:
        input: A tensor, a CuPy array or what `np.asarray` takes; the result is of that kind.
        dim: The axis that the index addresses.
        index: 1-D integers from 0 to `input.shape[dim] - 1`, one for each slice of `source`.
        source: The terms, in `input`'s dtype, and of its shape outside `dim`.
        alpha: A factor, taken as a float64 (or complex128). The products are exact.
        fold: K from 2 to 52 for the K-fold binned sum in place of the exact one.

    >>> reprosum.index_add(np.ones((2, 2)), 0, [1, 1], np.ones((2, 2)), alpha=0.5)
    array([[1., 1.],
           [2., 2.]])
    """
    is_usual = _are_defaults(0, alpha, fold)
    if is_usual and (found := usual.add(input, dim, index, source, Call.INDEX_ADD)) is not None:
        return found
    return _add(input, index, source, Call.INDEX_ADD, False, dim, alpha, fold)


def index_add_(
    input: OwnArray,
    dim: int,
    index: OwnArray,
    source: OwnArray,
    *,
    alpha: complex = 1,
    fold: int | None = None,
) -> OwnArray:
    """Do `index_add` in place, and return `input`. After an error it is unchanged."""
    if _are_defaults(dim, alpha, fold) and usual.add_few_rows(input, index, source):
        return input
    is_usual = _are_defaults(0, alpha, fold)
    if is_usual and usual.add(input, dim, index, source, Call.INDEX_ADD, True) is not None:
        return input
    return _add(input, index, source, Call.INDEX_ADD, True, dim, alpha, fold)


def _axis_of_src(dim: Any, axis: int | None, ndim: int) -> int:
    name, dim = arguments.either(
        "dim", None if axis is not None and dim == 0 else dim, "axis", axis
    )
    return arguments.one_axis(dim, ndim, name, "src")


def _result_dtype(library: Library, src: OwnArray, dtype: OwnDType, kind: Reduce) -> OwnDType:
    what = "the mean of src" if kind == Reduce.MEAN else "the sum of src"
    return arguments.result_dtype(library, library.dtype_of(src), what, dtype, kind == Reduce.MEAN)


def _dimensions(index: OwnArray) -> int:
    if isinstance(index, list | tuple):
        return 1 + _dimensions(index[0]) if index and not isinstance(index[0], int) else 1
    return getattr(index, "ndim", 1)


def _by_rows(
    src: Any, index: Any, dim: Any, dim_size: Any, reduce: Any, dtype: Any, fold: Any, axis: Any
) -> OwnArray:
    src = portable.checked(src, "src")
    dim, src = _axis_of_src(dim, axis, src.ndim), _at_least_1d(src)
    size = None if dim_size is None else arguments.size(dim_size, "dim_size")
    rows = ByCell.of(src, index, dim, size)
    if reduce not in ("min", "max"):
        return rows.shaped(
            scatter(rows.flat(src), rows.index, 0, rows.cells, reduce, dtype=dtype, fold=fold)
        )
    if dtype is not None or fold is not None:
        raise ValueError(
            f'reduce is "{reduce}", which rounds nothing, so it takes no dtype or fold'
        )
    return rows.shaped(rows.extremes(src, reduce == "max")[0])


def scatter(
    src: OwnArray,
    index: OwnArray,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    dtype: OwnDType = None,
    fold: int | None = None,
    axis: int | None = None,
) -> OwnArray:
    """Reduce the slices of `src` that share an index exactly, as PyG's `scatter`.

    Args:
        src: A tensor, a CuPy array or what `np.asarray` takes; the result is of that kind.
        index: 1-D integers, one for each slice of `src` along `dim`. One with more dimensions gets
            axes of size 1 at its end, and then broadcasts to `src`.
        dim: The axis that the index addresses. `axis` is a synonym.
        dim_size: The result's size along `dim`; `max(index) + 1` if None.
        reduce: "sum" or "add", "mean", "min" or "max". A cell that no index names is zero.
        dtype: The result's dtype. The terms are never cast to it first.
        fold: K from 2 to 52 for the K-fold binned sum in place of the exact one.

    >>> reprosum.scatter([1.0, 2.0, 4.0], [2, 0, 2], reduce="mean")
    array([2. , 0. , 2.5])
    """
    is_usual = dtype is fold is axis is None
    if is_usual and (found := usual.scatter(src, index, dim, dim_size, reduce)) is not None:
        return found
    is_extreme = isinstance(reduce, str) and reduce in ("min", "max")
    if is_extreme or _dimensions(index) > 1:
        return _by_rows(src, index, dim, dim_size, reduce, dtype, fold, axis)
    library, kind = lazy_library_of(src, index), arguments.reduce(reduce, '"min", "max", ')
    src = library.operand(src, "src")
    dim, src = _axis_of_src(dim, axis, src.ndim), _at_least_1d(src)
    index = _at_least_1d(library.index(index, "index", src))
    _require_entry_a_row(index, "index", src, "src", dim)
    size = None if dim_size is None else arguments.size(dim_size, "dim_size")
    result = _result_dtype(library, src, dtype, kind)
    job = Scatter(
        Call.SCATTER, dim, size, 1, kind, arguments.fold(fold, library, src, result, kind)
    )
    return library.scatter(job, None, src, index, result)


def segment_csr(
    src: OwnArray,
    indptr: OwnArray,
    dim: int = 0,
    reduce: str = "sum",
    *,
    dtype: OwnDType = None,
    axis: int | None = None,
) -> OwnArray:
    """Return the exact sum or mean of each run `indptr[i]:indptr[i + 1]` of `src` along `dim`.

    The offsets never decrease and lie within `src`, but need not cover it. An empty segment is
    zero. The other arguments are those of `scatter`.

    >>> reprosum.segment_csr([1.0, 2.0, 4.0, 8.0], [0, 2, 2, 3])
    array([3., 0., 4.])
    """
    library, kind = library_of(src), arguments.reduce(reduce)
    src = library.operand(src, "src")
    dim, src = _axis_of_src(dim, axis, src.ndim), _at_least_1d(src)
    indptr = library.index(indptr, "indptr", src)
    _require_1d(indptr, "indptr")
    if indptr.shape[0] == 0:
        raise ValueError("indptr is empty, but needs one more entry than there are segments")
    result = _result_dtype(library, src, dtype, kind)
    return library.scatter(Scatter(Call.SEGMENT_CSR, dim, None, 1, kind), None, src, indptr, result)


def bincount(x: OwnArray, weights: OwnArray = None, minlength: int = 0) -> OwnArray:
    """Return how often each integer occurs in the 1-D `x`, or the exact sum of its weights.

    The result has `max(x) + 1` entries, and at least `minlength`. Counts are int64. Sums are
    float64, or float32 for a tensor of float32 weights.

    >>> reprosum.bincount([0, 2, 2], [0.5, 1.0, 2.0])
    array([0.5, 0. , 3. ])
    """
    if (found := usual.bincount(x, weights, minlength)) is not None:
        return found
    library = lazy_library_of(weights if is_tensor(weights) or is_cupy(weights) else x, weights)
    x, weights = library.bincount_operands(x, weights)
    minlength = arguments.size(minlength, "minlength")
    _require_1d(x, "x")
    if weights is None:
        return library.count(x, minlength)
    _require_1d(weights, "weights")
    _require_entry_a_row(x, "x", weights, "weights", 0)
    if library.kind_of(weights.dtype) == "c":
        raise TypeError(f"weights must be real, but has dtype {weights.dtype}")
    job = Scatter(Call.BINCOUNT, 0, minlength)
    return library.scatter(job, None, weights, x, library.bincount_dtype(weights))
