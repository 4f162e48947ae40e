"""A short route for small contiguous scatters, whose cost is otherwise all in Python.

It handles the plain case and nothing else. On a bad index or an open output it declines, and the
general route starts afresh.
"""

import functools
import math
from typing import Any

import numpy as np

from reprosum._jobs.dtypes import Array, DType, encoding_of
from reprosum._jobs.kinds import Call
from reprosum._jobs.scatter import Scatter
from reprosum.cpu.common.finish import TILE
from reprosum.cpu.runtime import recording
from reprosum.cpu.scatter import table_pass

Shape = tuple[int, ...]

MAX_TERMS = 8192
_OTHER_CALLS = Call.SEGMENT_CSR, Call.BINCOUNT


def is_plain(job: Scatter) -> bool:
    return job.alpha == 1 and not (job.reduce or job.fold or job.call in _OTHER_CALLS)


@functools.lru_cache(maxsize=1024)
def _prepare(
    given: Shape | None,
    source: Shape,
    index: Shape,
    dtypes: tuple[DType, DType],
    dim: int,
    size: Any,
) -> tuple[Shape, Any] | None:
    cells = size if given is None else given[dim]
    shape = (*source[:dim], cells, *source[dim + 1 :])
    if dtypes[0].kind not in "fV" or cells is None or (given is not None and given != shape):
        return None
    if index not in (source, (source[dim],)):
        return None
    if not (0 < math.prod(shape) <= TILE and 0 < math.prod(source) <= MAX_TERMS):
        return None
    terms = math.prod(source[:dim]), source[dim], math.prod(source[dim + 1 :])
    encoding, index_encoding = map(encoding_of, dtypes)
    return shape, table_pass.prepare_small(encoding, index_encoding, terms, cells, len(index) == 1)


def scatter(
    base: Any,
    base_shape: Shape | None,
    source: Any,
    source_shape: Shape,
    index: Any,
    index_shape: Shape,
    dtypes: tuple[DType, DType],
    dim: int,
    size: int | None,
) -> Array | None:
    """Operands are C-contiguous arrays or addresses. dtypes are the terms' and the index's."""
    prepared = _prepare(base_shape, source_shape, index_shape, dtypes, dim, size)
    if prepared is None or recording.current():
        return None
    out = np.empty(prepared[0], dtypes[0])
    return None if prepared[1](out, base, source, index) else out


def scatter_arrays(
    job: Scatter, base: Array | None, source: Array, index: Array, cells: int, dtype: DType
) -> Array | None:
    if source.size > MAX_TERMS or source.dtype != dtype or not is_plain(job):
        return None
    if not (source.flags.c_contiguous and index.flags.c_contiguous):
        return None
    if base is not None and (not base.flags.c_contiguous or base.dtype != dtype):
        return None
    shape, dtypes = None if base is None else base.shape, (dtype, index.dtype)
    return scatter(base, shape, source, source.shape, index, index.shape, dtypes, job.dim, cells)
