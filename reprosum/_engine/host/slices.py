"""The ladder of a matrix product: picks how many slices each tile needs."""

import numpy as np

from reprosum._core.formats import FLOAT32
from reprosum._core.slices import MAX_LENGTH
from reprosum._engine.dtypes import Array
from reprosum._engine.host.axes import coalesce
from reprosum._engine.host.blocks import attempts, shares
from reprosum._engine.host.ladder import RESOLVE_SHARE, make_target, open_outputs
from reprosum.cpu import pool
from reprosum.cpu.blocks import Block, Matrices, Product
from reprosum.cpu.layout import Target, make_axes
from reprosum.cpu.passes import Encodings
from reprosum.cpu.strips import RIVALS_BLAS

# Matrices with no more products than this each are multiplied without BLAS.
SMALL = 1 << 19
# So are those of level 0 with a side this short, whose packing and proving rival their product.
FUSED_SIDE = 1024
MAX_LEVEL = 6
# Beyond this length, one slice leaves so many float64 entries open that two are quicker.
_ONE_SLICE_LENGTH = 1280
# An entry costs about 8 times as much in a direct estimate as in a float64 product. Above this
# share of open entries, a few more products are cheaper.
RETRY_SHARE = 0.35
_SAMPLE_LINES = 16


def _matrices(lines: Array) -> Matrices:
    return Matrices(
        lines, make_axes(coalesce(list(zip(lines.shape[:-2], lines.strides, strict=False))))
    )


def _first_level(encodings: Encodings, length: int) -> int:
    if encodings.result.precision > FLOAT32.precision:
        return 1 if length <= _ONE_SLICE_LENGTH else 2
    return 0 if encodings.stay_in_range else 1


def _is_small(product: Product) -> bool:
    _, rows, columns = product.target.out.shape
    return int(rows * columns * product.left.array.shape[-1]) <= SMALL


def _level_for_sample(product: Product, block: Block, failed: int) -> int | None:
    """Return the least level that settles a sample of the open entries, if one does."""
    is_open = open_outputs(block.of(product.target.out))
    item = int(is_open.sum(axis=(1, 2)).argmax())
    rows, columns = (
        part.start
        + found[np.linspace(0, len(found) - 1, min(len(found), _SAMPLE_LINES), dtype=int)]
        for part, found in (
            (block.rows, is_open[item].any(1).nonzero()[0]),
            (block.columns, is_open[item].any(0).nonzero()[0]),
        )
    )
    item += block.items.start
    at = np.unravel_index(item, product.left.array.shape[:-2])
    left, right = product.left.array[at][rows], product.right.array[at][columns]
    out = np.empty((1, len(rows), len(columns)), product.target.out.dtype)
    base = product.target.base
    base = None if base is None else np.ascontiguousarray(base[item][np.ix_(rows, columns)])
    uses_blas = not _is_small(product)  # as the tile will: our own kernel has a tighter bound
    sample = Product(
        _matrices(left), _matrices(right), make_target(out, base), product.encodings, uses_blas
    )
    whole = Block(*map(range, out.shape))
    for level in range(failed + 1, MAX_LEVEL + 1):
        left_open = sum(attempt.left_open for attempt in attempts(sample, whole, level))
        if left_open <= RESOLVE_SHARE * out.size:
            return level
    return None


def _try_level(product: Product, block: Block, level: int) -> tuple[int, list[tuple[Block, int]]]:
    """Return how many entries are left for rung 3, and the tiles that want a higher level."""
    left_open, hard = 0, []
    for attempt in attempts(product, block, level):
        entries = attempt.block.of(product.target.out).size
        was_retried = 0 < attempt.left_open <= RETRY_SHARE * entries
        if was_retried:
            attempt.retry()
        if attempt.left_open > RESOLVE_SHARE * entries:
            higher = _level_for_sample(product, attempt.block, level)
            if higher is not None:
                hard.append((attempt.block, higher))
                continue
            if not was_retried:
                attempt.retry()
        left_open += attempt.left_open
    return left_open, hard


def _redo(product: Product, block: Block, level: int) -> int:
    """A sample can mislead, so the parts of a tile may climb further."""
    left_open, hard = _try_level(product, block, level)
    return left_open + sum(_redo(product, *tile) for tile in hard)


def _suits_fusing(rows: int, columns: int, length: int) -> bool:
    return RIVALS_BLAS and min(rows, columns, length) <= FUSED_SIDE and length <= MAX_LENGTH


def multiply(left: Array, right: Array, target: Target, encodings: Encodings) -> int:
    """Multiply lines by lines, (*batch, line, inner). Return how many entries are left open."""
    whole, length = Block(*map(range, target.out.shape)), left.shape[-1]
    level = _first_level(encodings, length)
    product = Product(_matrices(left), _matrices(right), target, encodings, False)
    is_small, with_blas = _is_small(product), product._replace(uses_blas=True)
    if is_small or (level == 0 and _suits_fusing(len(whole.rows), len(whole.columns), length)):
        tried = pool.run_all(lambda block: _try_level(product, block, level), shares(whole, length))
    else:
        tried = [_try_level(with_blas, whole, level)]
    left_open, hard = sum(n for n, _ in tried), [tile for _, found in tried for tile in found]
    if is_small:
        return left_open + sum(pool.run_all(lambda tile: _redo(product, *tile), hard))
    return left_open + sum(_redo(with_blas, *tile) for tile in hard)
