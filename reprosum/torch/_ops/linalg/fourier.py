"""Fourier transforms of any length, in float64."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from reprosum._core.elementwise import functions
from reprosum.cpu import backend as cpu
from reprosum.torch._ops.common import DOUBLE, apply
from reprosum.torch._ops.table import Unsupported, recipe, require

_COMPLEX = torch.complex128
_MOST_CACHED = 1 << 16


def _on_circle(steps: Tensor, count: int) -> list[Tensor]:
    """Return the cosine and the sine of 2 pi steps / count."""
    return [apply(functions.sine_of_turns, steps, count, shift, dtype=DOUBLE) for shift in (1, 0)]


def _cached_if_short(function: Any) -> Any:
    cached = functools.lru_cache(maxsize=16)(function)
    return lambda length, *rest: (cached if length <= _MOST_CACHED else function)(length, *rest)


@_cached_if_short
def _turns(length: int) -> Any:
    return torch.cat(_on_circle(torch.arange(length, device="cpu"), length)).numpy()


@_cached_if_short
def _chirp(length: int, is_inverse: bool) -> cpu.fourier.Chirp:
    size, places = 1 << (2 * length - 2).bit_length(), torch.arange(length, device="cpu")
    cosine, sine = _on_circle(places * places % (2 * length), 2 * length)
    sine = sine if is_inverse else -sine
    reverse = torch.complex(cosine, -sine)
    kernel = torch.cat([reverse, reverse.new_zeros(size - 2 * length + 1), reverse[1:].flip(0)])
    spectrum = torch.view_as_real(_along(kernel, -1, False)).T.flatten()
    return cpu.fourier.Chirp(length, torch.cat([cosine, sine]).numpy(), spectrum.numpy())


def _along(
    x: Tensor,
    dim: int,
    is_inverse: bool,
    dtype: torch.dtype = _COMPLEX,
    kept: int | None = None,
    divisor: float = 1,
) -> Tensor:
    """Return the first points of a transform. A real dtype keeps their real parts."""
    lines, length = x.detach().movedim(dim, -1), x.shape[dim]
    out = torch.empty(*lines.shape[:-1], kept or length, dtype=dtype, device="cpu")
    if out.numel():
        given, found = (
            (torch.view_as_real(y) if y.is_complex() else y[..., None]).flatten(0, -3).numpy()
            for y in (lines.resolve_conj().cpu().contiguous()[None], out[None])
        )
        chirp = _chirp(length, is_inverse) if cpu.fourier.radices_of(length) is None else None
        turns = _turns(len(chirp.spectrum) // 2 if chirp else length)
        cpu.fourier.transform(given, found, turns, is_inverse, float(divisor), chirp)
    return out.to(x.device).movedim(-1, dim)


def _divisor(x: Tensor, sizes: list[int], normalisation: int) -> float:
    if x.dtype.to_real() not in (torch.float32, DOUBLE):
        raise Unsupported("for 16-bit numbers")
    require(min(sizes) > 0)
    return (1, math.sqrt(math.prod(sizes)), math.prod(sizes))[normalisation]


def _laid_out(out: Tensor, x: Tensor, dims: list[int], fixed: int) -> Tensor:
    """Give a result the strides that torch would.

    It puts the other axes first. Each group keeps x's order, but for the last `fixed` dims.
    """
    free = dims[: len(dims) - fixed]
    groups = [axis for axis in range(x.ndim) if axis not in dims], free
    order = [axis for group in groups for axis in sorted(group, key=lambda a: -x.stride()[a])]
    order += dims[len(free) :]
    return out.permute(order).contiguous().permute([order.index(a) for a in range(x.ndim)])


def _along_each(x: Tensor, dims: list[int], is_inverse: bool, *last: Any) -> Tensor:
    """Transform along each axis, from the last. Only the final one rounds and divides."""
    for dim in sorted(dims, reverse=True):
        x = _along(x, dim, is_inverse, *(last if dim == min(dims) else ()))
    return x


@recipe("_fft_c2c")
def complex_to_complex(x: Tensor, dims: list[int], normalisation: int, is_forward: bool) -> Tensor:
    require(x.is_complex())
    if not dims:
        return x.clone()
    divisor = _divisor(x, [x.shape[dim] for dim in dims], normalisation)
    return _laid_out(_along_each(x, dims, not is_forward, x.dtype, None, divisor), x, dims, 0)


def _mirrored(half: Tensor, dims: list[int], length: int) -> Tensor:
    """Complete the last of these axes with the conjugates of the opposite points."""
    rest = half.narrow(dims[-1], 1, (length - 1) // 2).flip(dims).conj_physical()
    rest = rest.roll([1] * len(dims[:-1]), dims[:-1]) if dims[:-1] else rest
    return torch.cat([half, rest], dims[-1])


def _clear_real_points(half: Tensor, dim: int, length: int) -> Tensor:
    for point in (0,) if length % 2 else (0, length // 2):
        half.imag.select(dim, point).zero_()
    return half


@recipe("_fft_r2c")
def real_to_complex(x: Tensor, dims: list[int], normalisation: int, is_one_sided: bool) -> Tensor:
    require(x.is_floating_point())
    (*others, last), dtype = dims, torch.promote_types(x.dtype, torch.complex64)
    length, divisor = x.shape[last], _divisor(x, [x.shape[dim] for dim in dims], normalisation)
    ending = (_COMPLEX, length // 2 + 1) if others else (dtype, length // 2 + 1, divisor)
    out = _clear_real_points(_along(x, last, False, *ending), last, length)
    out = _along_each(out, others, False, dtype, None, divisor)
    return _laid_out(out if is_one_sided else _mirrored(out, dims, length), x, dims, 1)


@recipe("_fft_c2r")
def complex_to_real(x: Tensor, dims: list[int], normalisation: int, length: int) -> Tensor:
    *others, last = dims
    require(x.is_complex() and x.shape[last] > length // 2)
    divisor = _divisor(x, [*(x.shape[dim] for dim in others), length], normalisation)
    half = _along_each(x.narrow(last, 0, length // 2 + 1), others, True)
    whole = _clear_real_points(_mirrored(half, [last], length), last, length)
    return _laid_out(_along(whole, last, True, x.dtype.to_real(), None, divisor), x, dims, 1)
