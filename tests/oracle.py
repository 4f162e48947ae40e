"""Exact answers from Python's integers and fractions. Shares no code with reprosum."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
SCALE = 1074  # every float is a whole number of 2**-1074


def is_special(x):
    return isinstance(x, float) and not math.isfinite(x)


def scaled(x):
    numerator, denominator = x.as_integer_ratio()
    return numerator << (SCALE + 1 - denominator.bit_length())


def exact_sum(terms):
    """Return a Fraction, or a float if a term is not finite. Terms are ints or floats."""
    specials = [term for term in terms if is_special(term)]
    return sum(specials) if specials else Fraction(sum(map(scaled, terms)), 1 << SCALE)


def exact_dot(xs, ys):
    pairs = list(zip(xs, ys, strict=True))
    specials = [x * y for x, y in pairs if is_special(x) or is_special(y)]
    if specials:
        return sum(specials)
    total = 0
    for x, y in pairs:
        (m, d), (n, e) = x.as_integer_ratio(), y.as_integer_ratio()
        total += m * n << (2 * SCALE + 2 - d.bit_length() - e.bit_length())
    return Fraction(total, 1 << 2 * SCALE)


def nearest(value, precision, min_exponent=None):
    """Round a Fraction to that many bits, ties to even, with no overflow."""
    if value == 0:
        return value
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    if abs(value) < Fraction(2) ** exponent:
        exponent -= 1
    if min_exponent is not None:
        exponent = max(exponent, min_exponent)
    unit = Fraction(2) ** (exponent + 1 - precision)
    return round(value / unit) * unit


def rounded(value, dtype):
    """Return the float that equals value rounded once to a real dtype."""
    if is_special(value):
        return math.nan if math.isnan(value) else value
    info = ml_dtypes.finfo(dtype)
    result = abs(nearest(Fraction(value), info.nmant + 1, info.minexp))
    size = math.inf if result >= 2**info.maxexp else float(result)
    return -size if value < 0 else size


def part_dtype(dtype):
    dtype = np.dtype(dtype)
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def numbers(x):
    """Return an array of Python numbers with the same values."""
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):  # signalling NaN
        return x.astype({"f": "f8", "V": "f8", "c": "c16"}.get(x.dtype.kind, "O")).astype(object)


def as_array(values, shape, dtype):
    """Pack numbers that the dtype holds exactly."""
    wide = np.array(values, "c16" if np.dtype(dtype).kind == "c" else "f8")
    return wide.astype(dtype).reshape(shape)


def scalar(value, dtype):
    return as_array(rounded(value, dtype), (), dtype)


def root(value):
    """Return a Fraction that rounds as the square root of a sum of products does."""
    if is_special(value):
        return value
    bits = SCALE + 64
    square = int(value * 4**bits)
    floor = math.isqrt(square)
    return Fraction(2 * floor + (floor * floor != square), 2 << bits)


def finish(value, dtype, divisor=1):
    return rounded(value / divisor if divisor else math.nan, part_dtype(dtype))


def products(xs, ys, dtype, divisor=1):
    """Return the rounded sum of x * y. A real factor scales each part of the other alone."""
    real, imag = [], []
    for x, y in zip(xs, ys, strict=True):
        real.append((x.real, y.real))
        if isinstance(x, complex):
            imag.append((x.imag, y.real))
        if isinstance(y, complex):
            imag.append((x.real, y.imag))
        if isinstance(x, complex) and isinstance(y, complex):
            real.append((-x.imag, y.imag))
    parts = [exact_dot([x for x, _ in part], [y for _, y in part]) for part in (real, imag)]
    if np.dtype(dtype).kind != "c":
        return finish(parts[0], dtype, divisor)
    return complex(finish(parts[0], dtype, divisor), finish(parts[1], dtype, divisor))


def total(terms, dtype, divisor=1):
    if np.dtype(dtype).kind != "c":
        return finish(exact_sum(terms), dtype, divisor)
    real, imag = exact_sum([t.real for t in terms]), exact_sum([t.imag for t in terms])
    return complex(finish(real, dtype, divisor), finish(imag, dtype, divisor))


def fold_sum(terms, fold, dtype):
    """The K-fold binned sum, step by step as docs/guarantees.md defines it."""
    if any(map(is_special, terms)):
        return rounded(exact_sum(terms), dtype)
    largest = max(map(abs, terms), default=0.0)
    top = min(51, (1024 - math.frexp(largest)[1]) // 40) if largest else 51
    units = [1 << (SCALE + 985 - 40 * min(top + k, 51)) for k in range(fold)]
    totals = [0] * fold
    for rest in map(scaled, terms):
        for k, unit in enumerate(units):
            digit = (2 * abs(rest) + unit) // (2 * unit) * (1 if rest > 0 else -1)
            totals[k] += digit
            rest -= digit * unit
    primary = [t % 2**50 * unit for t, unit in zip(totals, units, strict=True)]
    carry = [t * unit - p for t, unit, p in zip(totals, units, primary, strict=True)]
    pairs = [term for k in range(1, fold) for term in (carry[k], primary[k - 1])]
    result = Fraction(0)
    for term in [carry[0], *pairs, primary[-1]]:
        result = nearest(result + term, 53)
    return rounded(rounded(result / 2**SCALE, np.float64), dtype)


def _lines(x, axes):
    """Return the shape of a reduction's result, and the terms of each of its elements."""
    axes = tuple(range(x.ndim)) if axes is None else tuple(np.atleast_1d(axes).astype(int))
    moved = np.moveaxis(numbers(x), axes, range(x.ndim - len(axes), x.ndim))
    shape = moved.shape[: x.ndim - len(axes)]
    return shape, moved.reshape(math.prod(shape), math.prod(moved.shape[len(shape) :]))


def reduce(x, axes=None, dtype=None, mean=False, skip_nan=False, fold=None):
    dtype = x.dtype if dtype is None else dtype
    if np.dtype(dtype).kind == "c" and x.dtype.kind != "c":
        return reduce(x, axes, part_dtype(dtype), mean, skip_nan, fold).astype(dtype)
    (shape, lines), values = _lines(x, axes), []
    for row in lines:
        terms = [t for t in row if t == t or not skip_nan]
        if fold:
            values.append(fold_sum(terms, fold, dtype))
        else:
            values.append(total(terms, dtype, len(terms) if mean else 1))
    return as_array(values, shape, dtype)


def scatter(base, dim, index, src, alpha=1, mean=False, fold=None):
    """index is 1-D, or as torch.scatter_add takes it. The result has base's dtype."""
    if index.ndim < src.ndim:
        index = np.broadcast_to(
            np.expand_dims(index, [a for a in range(src.ndim) if a != dim]), src.shape
        )
    cells, terms, own = {}, numbers(src), numbers(base)
    for at in np.ndindex(index.shape):
        cells.setdefault((*at[:dim], int(index[at]), *at[dim + 1 :]), []).append(terms[at])
    out = base.copy()
    for cell, found in cells.items():
        if fold:
            value = fold_sum([own[cell], *(alpha * t for t in found)], fold, base.dtype)
        else:
            factors = [1, *[alpha] * len(found)]
            value = products([own[cell], *found], factors, base.dtype, len(found) if mean else 1)
        out[cell] = as_array(value, (), base.dtype)
    return out


def matmul(a, b, dtype, bias=None):
    """Multiply arrays of two axes or more."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = (np.broadcast_to(numbers(x), (*batch, *x.shape[-2:])) for x in (a, b.mT))
    shape = (*batch, a.shape[-2], b.shape[-1])
    added = np.broadcast_to(numbers(np.zeros(()) if bias is None else bias), shape)
    values = [
        products([added[at], *rows[at[:-1]]], [1, *columns[(*at[:-2], at[-1])]], dtype)
        for at in np.ndindex(shape)
    ]
    return as_array(values, shape, dtype)


def cumsum(x, axis, dtype):
    def prefixes(terms):
        totals = itertools.accumulate((exact_sum([term]) for term in terms), _add)
        return [rounded(total, part_dtype(dtype)) for total in totals]

    out = np.zeros(x.shape, dtype)
    for source, target in (
        [(x.real, out.real), (x.imag, out.imag)] if x.dtype.kind == "c" else [(x, out)]
    ):
        lines, results = np.moveaxis(numbers(source), axis, -1), np.moveaxis(target, axis, -1)
        for at in np.ndindex(lines.shape[:-1]):
            results[at] = as_array(prefixes(lines[at]), -1, results.dtype)
    return out


def _add(a, b):
    specials = [x for x in (a, b) if is_special(x)]
    return sum(specials) if specials else a + b


def moment(x, axes, dtype, ddof=None, is_root=False):
    """Return the variance, from its deviations, or with no ddof the norm."""
    shape, lines = _lines(x, axes)
    values = []
    for line in lines:
        parts = [[t.real for t in line], [t.imag for t in line]]
        flat = parts[0] + parts[1]
        if ddof is None:
            values.append(root(exact_dot(flat, flat)))
        elif len(line) <= max(ddof, 0) or any(map(is_special, flat)):
            values.append(math.nan)
        else:
            n, squares = len(line), 0
            for whole in ([scaled(t) for t in part] for part in parts):
                whole_total = sum(whole)
                squares += sum((n * t - whole_total) ** 2 for t in whole)
            variance = Fraction(squares, n * n << 2 * SCALE) / (n - Fraction(ddof))
            values.append(root(variance) if is_root else variance)
    return as_array([rounded(value, dtype) for value in values], shape, dtype)
