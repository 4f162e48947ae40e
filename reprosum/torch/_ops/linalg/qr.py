"""Householder's QR, with the reflections of a panel applied together."""

from typing import NamedTuple

from torch import Tensor

from reprosum.cpu import backend as cpu
from reprosum.torch._ops.linalg.matrices import (
    by_columns,
    identity,
    on_host,
    panels,
    product,
    require_matrices,
    subtract_product,
    widened,
)
from reprosum.torch._ops.linalg.triangles import substitute
from reprosum.torch._ops.table import recipe, require


class Reflections(NamedTuple):
    """Reflection j is I - factors[j] v v^T, where v is 1 and then what lies below the diagonal."""

    packed: Tensor
    factors: Tensor

    def apply_panel(self, at: slice, x: Tensor, is_transposed: bool) -> None:
        """Apply a panel's reflections to x, which holds the rows from the panel's first on."""
        if x.numel():
            vectors, factors = self.packed[:, at.start :, at].tril(-1), self.factors[:, at, None]
            vectors.diagonal(0, 1, 2).fill_(1)
            overlaps, shares = (product(vectors.mT, y) * factors for y in (vectors, x))
            subtract_product(x, vectors, substitute(overlaps, shares, not is_transposed, True))

    def times(self, x: Tensor, is_transposed: bool = False) -> Tensor:
        """Multiply in place, by Q or its transpose."""
        for at in panels(self.factors.shape[1], not is_transposed):
            self.apply_panel(at, x[:, at.start :], is_transposed)
        return x

    def first_columns(self, count: int) -> Tensor:
        x = identity(self.packed, self.packed.shape[1], count).clone()
        for at in panels(self.factors.shape[1], True):
            self.apply_panel(at, x[:, at.start :, at.start :], False)
        return x


def reflections_of(a: Tensor) -> Reflections:
    x = widened(a.mT).mT
    found = Reflections(x, x.new_empty(len(x), min(a.shape[-2:])))
    for at in panels(min(a.shape[-2:])):
        on_host(cpu.panels.reflect, x[:, at.start :, at].mT, found.factors[:, at], changed=2)
        found.apply_panel(at, x[:, at.start :, at.stop :], True)
    return found


@recipe("linalg_qr")
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    require_matrices(a, square=False)
    require(mode in ("reduced", "complete", "r"))
    found, size = reflections_of(a), a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    r = by_columns(found.packed[:, :size].triu(), a.shape[:-2], a.dtype)
    if mode == "r":
        return a.new_empty(0), r
    return by_columns(found.first_columns(size), a.shape[:-2], a.dtype), r


@recipe("geqrf")
def packed_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    require_matrices(a, square=False)
    (packed, factors), batch = reflections_of(a), a.shape[:-2]
    return by_columns(packed, batch, a.dtype), factors.to(a.dtype).view(*batch, factors.shape[1])


def _given_reflections(packed: Tensor, factors: Tensor) -> Reflections:
    require_matrices(packed, factors[..., None], square=False)
    require(factors.shape[:-1] == packed.shape[:-2] and factors.shape[-1] <= min(packed.shape[-2:]))
    return Reflections(widened(packed), widened(factors[..., None])[..., 0])


@recipe("linalg_householder_product")
def householder_product(packed: Tensor, factors: Tensor) -> Tensor:
    given = _given_reflections(packed, factors)
    require(packed.shape[-1] <= packed.shape[-2])
    return by_columns(given.first_columns(packed.shape[-1]), packed.shape[:-2], packed.dtype)


@recipe("ormqr")
def times_q(
    packed: Tensor, factors: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    given, x = _given_reflections(packed, factors), x if left else x.mT
    require_matrices(packed, x, square=False)
    require(x.shape[:-1] == packed.shape[:-1])
    out = given.times(widened(x), transpose == left)
    return by_columns(out if left else out.mT, x.shape[:-2], x.dtype)
