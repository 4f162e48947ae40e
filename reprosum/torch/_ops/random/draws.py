"""Random ops, from Philox."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reprosum._api import functions as rs
from reprosum._core.elementwise import arithmetic, functions, philox
from reprosum._engine.backends import backend_of
from reprosum._libraries.torch.tensors import plain_view, view_of
from reprosum.torch._ops.captures import is_captured
from reprosum.torch._ops.common import DOUBLE, FLOATS, apply
from reprosum.torch._ops.keys import Stream, key_for_positions
from reprosum.torch._ops.reductions import ranking
from reprosum.torch._ops.table import Unsupported, always, composite, recipe, require

_ALL_BITS = 1 << 64


def _stream(x: Tensor, generator: torch.Generator | None) -> Stream:
    """Return a stream of x's shape, in which the parts of a complex number are two elements."""
    return Stream((*x.shape, 2) if x.is_complex() else x.shape, x.device, generator)


def _as_dtype_of(x: Tensor, values: Tensor) -> Tensor:
    values = torch.view_as_complex(values.contiguous()) if x.is_complex() else values
    is_alike = values.stride() == x.stride() and values.dtype == x.dtype
    return values if is_alike else torch.empty_like(x).copy_(values)


def _real_dtype(x: Tensor) -> torch.dtype:
    require(x.is_floating_point() or x.is_complex())
    return x.dtype.to_real()


@recipe("uniform", when=always)
def uniform(
    x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    """Draw from [low, high). A value that rounds up to the end of the range becomes its start."""
    require(0 <= high - low <= torch.finfo(_real_dtype(x)).max)
    values = _stream(x, generator).draw(philox.uniform, _real_dtype(x), low, high)
    return _as_dtype_of(x, values.masked_fill_(values == high, low))


def _normal(
    x: Tensor,
    mean: Tensor | float = 0.0,
    scale: Tensor | float = 1.0,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    require((scale >= 0).all() if isinstance(scale, Tensor) else scale >= 0)
    scale = scale * math.sqrt(0.5) if x.is_complex() else scale
    return _as_dtype_of(x, _stream(x, generator).draw(philox.normal, _real_dtype(x), mean, scale))


@recipe("normal_", when=always)
def fill_normal(x: Tensor, *parameters: float, generator: torch.Generator | None = None) -> Tensor:
    return x.copy_(_normal(x, *parameters, generator=generator))


@recipe("normal", when=always)
def normal(
    mean: Tensor | float,
    scale: Tensor | float = 1.0,
    size: Any = None,
    *,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    given = [x for x in (mean, scale) if isinstance(x, Tensor)]
    if given:
        size = torch.broadcast_shapes(*(x.shape for x in given))
        dtype = given[0].dtype
        device = given[0].device
    return _normal(torch.empty(size, dtype=dtype, device=device), mean, scale, generator=generator)


@recipe("log_normal", when=always)
def log_normal(
    x: Tensor, mean: float = 1.0, scale: float = 2.0, *, generator: torch.Generator | None = None
) -> Tensor:
    require(scale > 0)
    logarithms = _stream(x, generator).draw(philox.normal, DOUBLE, mean, scale)
    return _as_dtype_of(x, apply(functions.exp, logarithms, dtype=x.dtype))


@recipe("exponential", when=always)
def exponential(
    x: Tensor, rate: float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    require(rate > 0)
    return _as_dtype_of(x, _stream(x, generator).draw(philox.exponential, x.dtype, rate))


def _coins(x: Tensor, p: Tensor | float, generator: torch.Generator | None) -> Tensor:
    require(((p >= 0) & (p <= 1)).all() if isinstance(p, Tensor) else 0 <= p <= 1)
    p = p.to(x.device).expand(x.shape) if isinstance(p, Tensor) else p
    return Stream(x.shape, x.device, generator).draw(philox.bernoulli, torch.float32, p)


@recipe("bernoulli", when=always)
def bernoulli(
    x: Tensor, p: Tensor | float | None = None, *, generator: torch.Generator | None = None
) -> Tensor:
    return _coins(x, x if p is None else p, generator).to(x.dtype).contiguous()


@recipe("bernoulli_", when=always)
def fill_bernoulli(
    x: Tensor, p: Tensor | float = 0.5, *, generator: torch.Generator | None = None
) -> Tensor:
    return x.copy_(_coins(x, p, generator))


def _bits(stream: Stream) -> Tensor:
    """Return 64 random bits an element."""
    high, low = (stream.draw(philox.word, DOUBLE, second).long() for second in range(2))
    return high << 32 | low


@recipe("random", when=always)
def integers(x: Tensor, *bounds: Any, generator: torch.Generator | None = None) -> Tensor:
    """Draw integers as remainders of 63 bits, which are as even as torch's own."""
    if x.is_floating_point():
        last = int(2 / torch.finfo(x.dtype).eps)
        first = -int(torch.finfo(x.dtype).max)
    else:
        first, last = (
            (0, 1)
            if x.dtype == torch.bool
            else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    low = int(bounds[0]) if len(bounds) == 2 else 0
    high = int(bounds[-1]) if bounds and bounds[-1] is not None else last + 1
    require(first <= low < high <= (-first if x.is_floating_point() else last) + 1)
    bits, choices = _bits(Stream(x.shape, x.device, generator)), high - low
    if choices != _ALL_BITS:
        if choices > _ALL_BITS // 2:
            raise Unsupported("for a range of more than 2**63")
        bits = bits & (_ALL_BITS // 2 - 1)
        bits = (bits if choices == _ALL_BITS // 2 else bits % choices) + low
    return _as_dtype_of(x, bits)


def _declare_factories(
    name: str, fill: Callable[..., Tensor], default: torch.dtype | None = None
) -> None:
    def new(
        *arguments: Any,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = default,
        device: torch.device | None = None,
        **options: Any,
    ) -> Tensor:
        empty = torch.empty(arguments[-1], dtype=dtype or default, device=device)
        return fill(empty, *arguments[:-1], generator=generator)

    def like(
        x: Tensor, *bounds: int, generator: torch.Generator | None = None, **options: Any
    ) -> Tensor:
        return fill(torch.ops.aten.empty_like(x, **options), *bounds, generator=generator)

    recipe(name, when=always)(new)
    recipe(f"{name}_like", when=always)(like)


_declare_factories("rand", uniform)
_declare_factories("randn", _normal)
_declare_factories("randint", integers, torch.int64)


@recipe("randperm", when=always)
def permutation(
    count: int,
    *,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    require(count >= 0)
    order = _bits(Stream((count,), device, generator, has_rows=False)).argsort(stable=True)
    return order.to(dtype or torch.int64)


@recipe("multinomial", when=always)
def multinomial(
    weights: Tensor, count: int, replaces: bool = False, *, generator: torch.Generator | None = None
) -> Tensor:
    require(
        weights.is_floating_point() and weights.ndim in (1, 2) and count > 0 and weights.shape[-1]
    )
    require((weights >= 0).all() & weights.isfinite().all() & weights.any(-1).all())
    shape = (*weights.shape[:-1], count) if replaces else weights.shape
    stream = Stream(shape, weights.device, generator, has_rows=weights.ndim == 2)
    if not replaces:  # the first few of a race of exponential clocks
        return ranking.topk(weights / stream.draw(philox.exponential, DOUBLE, 1), count)[1]
    edges = rs.cumsum(weights, -1, dtype=DOUBLE)
    return torch.searchsorted(
        edges, (1 - stream.draw(philox.uniform, DOUBLE, 0, 1)) * edges[..., -1:]
    )


@recipe("native_dropout", when=always)
def native_dropout(x: Tensor, p: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    if is_training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = torch.empty_like(x, dtype=torch.bool)
    is_usual = x.layout is torch.strided and x.dtype in FLOATS and x.is_contiguous() and 0 <= p < 1
    is_usual = is_usual and (plain_view(x) is not None or (x.is_cuda and not is_captured(x)))
    if is_usual and (key := key_for_positions()) is not None:
        views = view_of(x), view_of(out := torch.empty_like(x)), view_of(is_kept)
        backend_of(views[0]).drop(*views, key, p)
        return out, is_kept
    is_kept.copy_(_coins(x, 1 - p, None))
    return dropout_backward(x, is_kept, 1 / (1 - p) if p < 1 else 0), is_kept


@recipe("native_dropout_backward")
def dropout_backward(grad: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    return apply(arithmetic.times, grad, is_kept, scale)


@composite(
    "dropout", when=lambda x, p, is_training: is_training and 0 < p <= 1 and x.is_floating_point()
)
def dropout(x: Tensor, p: float, is_training: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0]
