"""tensordot and einsum, each as one matmul or one sum."""

import collections
import math
import re
from typing import Any

from reprosum._api import arguments
from reprosum._api.products import matmul
from reprosum._api.reductions import sum
from reprosum._libraries import portable
from reprosum._libraries.choice import is_tensor, library_of
from reprosum._libraries.protocol import OwnArray, OwnDType

Labels = list[Any]  # letters, and for an ellipsis the axes' numbers from its end


def _operands(named: dict[str, Any]) -> list[Any]:
    model = next((x for x in named.values() if is_tensor(x)), next(iter(named.values())))
    return [portable.beside(x, model, name) for name, x in named.items()]


def _arranged(x: OwnArray, labels: Labels, order: Labels) -> OwnArray:
    """Put the axes of x in this order. A label that x lacks gets an axis of size 1."""
    x = x[(..., *[None] * (len(order) - len(labels)))]
    labels = [*labels, *(label for label in order if label not in labels)]
    sources = tuple(labels.index(label) for label in order)
    return portable.module_of(x).moveaxis(x, sources, tuple(range(len(order))))


def _contract(
    a: OwnArray, b: OwnArray, labels: list[Labels], out: Labels, sizes: Any, dtype: OwnDType
) -> OwnArray:
    """Multiply two labelled operands as one matmul.

    An axis that only one factor has, and is summed, is inside the one rounding too.
    """
    (of_a, of_b), inner = labels, [label for label in sizes if label not in out]
    batch = [label for label in out if label in of_a and label in of_b]
    rows, columns = ([x for x in out if x in own and x not in batch] for own in labels)

    def as_matrices(x: Any, own: Labels, *groups: Labels) -> Any:
        order = [label for group in groups for label in group]
        full = portable.broadcast(_arranged(x, own, order), tuple(sizes[label] for label in order))
        return full.reshape([math.prod(sizes[label] for label in group) for group in groups])

    left, right = (
        as_matrices(a, of_a, batch, rows, inner),
        as_matrices(b, of_b, batch, inner, columns),
    )
    order = [*batch, *rows, *columns]
    product = matmul(left, right, dtype=dtype).reshape([sizes[label] for label in order])
    return portable.scalar_if_0d(_arranged(product, order, out))


def tensordot(a: OwnArray, b: OwnArray, axes: Any = 2, *, dtype: OwnDType = None) -> OwnArray:
    """Return `np.tensordot(a, b, axes)`, with each entry exact and rounded once.

    `axes` is a count, of the last axes of `a` and the first of `b`, or a pair of axes or of lists.

    >>> float(reprosum.tensordot([[1e16, 1.0], [-1e16, 0.0]], np.ones((2, 2))))
    1.0
    """
    a, b = _operands({"a": a, "b": b})
    if not isinstance(axes, tuple | list):
        count = arguments.size(axes, "axes")
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise ValueError(f"axes is {axes}, but must be a count or a pair")
    ours, theirs = (
        [
            arguments.one_axis(each, x.ndim, "an axis", name)
            for each in (own if hasattr(own, "__len__") else [own])
        ]
        for x, name, own in zip((a, b), "ab", axes, strict=True)
    )
    is_sound = all(len(set(own)) == len(own) <= x.ndim for own, x in ((ours, a), (theirs, b)))
    if not is_sound or [a.shape[at] for at in ours] != [b.shape[at] for at in theirs]:
        shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
        raise ValueError(f"{shapes}, but their axes {ours} and {theirs} do not match")
    paired = dict(zip(theirs, ours, strict=True))
    labels = [list(range(a.ndim)), [paired.get(at, a.ndim + at) for at in range(b.ndim)]]
    sizes = dict(zip([*labels[0], *labels[1]], (*a.shape, *b.shape), strict=True))
    return _contract(a, b, labels, [x for x in sizes if x not in ours], sizes, dtype)


def _labels(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    hidden = ndim - len(before + after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or hidden < 0 or (hidden and not dots):
        raise ValueError(f"the subscripts {term!r} do not describe {ndim} dimensions")
    return [*before, *range(-hidden, 0), *after]


def _diagonals(x: OwnArray, labels: Labels) -> tuple[Any, Labels]:
    for label in labels:
        if labels.count(label) > 1:
            first, second = [at for at, each in enumerate(labels) if each == label][:2]
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"an operand's axes {label!r} differ in size: {tuple(x.shape)}")
            others = [each for at, each in enumerate(labels) if at not in (first, second)]
            return _diagonals(x.diagonal(0, first, second), [*others, label])
    return x, labels


def _output(text: str | None, labels: list[Labels]) -> Labels:
    counts = collections.Counter(label for own in labels for label in own)
    hidden = sorted(label for label in counts if isinstance(label, int))
    if text is None:
        return [*hidden, *sorted(x for x, n in counts.items() if n == 1 and x not in hidden)]
    out = _labels(text, len(text.replace("...", "")) + len(hidden) * ("..." in text))
    if len(set(out)) < len(out) or not set(out) <= set(counts):
        raise ValueError(f"the output {text!r} repeats a subscript, or has one that no operand has")
    return out


def einsum(subscripts: str, *operands: Any, dtype: OwnDType = None) -> OwnArray:
    """Return `np.einsum` of one or two operands, as one exact sum for each output.

    >>> float(reprosum.einsum("ij,k->", [[1e16, 1.0], [-1e16, 0.0]], [2.0, 1.0]))
    3.0
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts has type {type(subscripts).__name__}, but must be a string")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if not 1 <= len(operands) <= 2 or given.count(",") + 1 != len(operands):
        raise ValueError(
            f"einsum takes one or two operands, one for each term of {subscripts!r}, but has "
            f"{len(operands)}"
        )
    arrays = _operands({f"operands[{at}]": x for at, x in enumerate(operands)})
    labels = [_labels(term, x.ndim) for term, x in zip(given.split(","), arrays, strict=True)]
    out, sizes = _output(wanted if arrow else None, labels), dict[Any, int]()
    for at, x in enumerate(arrays):
        arrays[at], labels[at] = _diagonals(x, labels[at])
        for label, size in zip(labels[at], arrays[at].shape, strict=True):
            if size != 1 != sizes.get(label, size) != size:
                raise ValueError(f"the subscript {label!r} has sizes {sizes[label]} and {size}")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if len(arrays) == 2:
        return _contract(arrays[0], arrays[1], labels, out, sizes, dtype)
    x = _arranged(arrays[0], labels[0], [*out, *(label for label in sizes if label not in out)])
    dtype = library_of(x).dtype_of(x) if dtype is None else dtype
    return sum(x[..., None], tuple(range(len(out), x.ndim + 1)), dtype=dtype)
