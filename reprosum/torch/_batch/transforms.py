"""Recognises a transformed tensor, such as `1 + w`, in every part and on every rank.

Each part computes it afresh, so it is known by what it does to a gradient: a fixed probe is sent
back to the parameters, and the result is hashed.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from reprosum._jobs.dtypes import Array
from reprosum._libraries.torch import compat
from reprosum.torch._batch.origins import Transformed
from reprosum.torch._exact import cells
from reprosum.torch._host.bookkeeping import bookkeeping, without_autocast
from reprosum.torch._host.interrupts import undone
from reprosum.torch._sharded.presence import whole

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Identity(NamedTuple):
    parameters: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    digest: bytes

    def could_be_a_prefix_of(self, other: "Identity") -> bool:
        """Say whether the shapes fit, as those of `exp(table[:5])` and `exp(table[:9])` do."""
        ours, theirs = ((x.parameters, x.dtype, len(x.shape)) for x in (self, other))
        fits = all(a <= b for a, b in zip(self.shape, other.shape, strict=False))
        return ours == theirs and fits and self.shape != other.shape


def _probe(shape: Sequence[int], like: Tensor, seed: int = 0) -> Tensor:
    """Return a fixed gradient. A smaller one is a prefix of a larger, along every axis."""
    with bookkeeping():
        draws = [np.random.default_rng([seed, at]).random(n) for at, n in enumerate(shape)]
        total = torch.tensor(0.8, dtype=torch.float64)
        for draw in draws:
            total = total[..., None] + torch.from_numpy(draw)
        return (total.frac() - 0.5).float().to(like.device, like.dtype)


def _bits(x: Tensor) -> Tensor:
    """Return x as integers, in which zeros of either sign are alike, and so are all NaN."""
    x = x.to_dense().nan_to_num() + 0.0
    return x.contiguous().view(_INTEGERS[x.itemsize])


def _classes(signatures: list[Tensor], axis: int) -> tuple[Array, Array]:
    """Group equal slices. Return each group's first slice, in order, and each slice's group."""
    with bookkeeping():
        size = signatures[0].shape[axis]
        lines = torch.cat([_bits(x).movedim(axis, 0).reshape(size, -1) for x in signatures], 1)
        odd = np.random.default_rng(0).integers(1 << 62, size=lines.shape[1]) * 2 + 1
        mixed = lines.long() * torch.from_numpy(odd).to(lines.device)
        hashes = (mixed ^ (mixed >> 32)).sum(1).cpu().numpy()
    _, first, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return np.sort(first), np.searchsorted(np.sort(first), first[groups])


def _rotation(groups: Any) -> Any:
    """Return a permutation that takes each slice to the next of its group."""
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], groups[order])
    sizes = np.bincount(groups)[groups[order]]
    rotation = np.empty_like(order)
    rotation[order] = order[starts + (np.arange(len(order)) - starts + 1) % sizes]
    return rotation


@contextlib.contextmanager
def without_hooks(parameters: list[Tensor]) -> Iterator[None]:
    both = (y for x in parameters for y in (x._backward_hooks, x._post_accumulate_grad_hooks))
    held = [(hooks, dict(hooks)) for hooks in both if hooks]

    def clear() -> None:
        for hooks, _ in held:
            hooks.clear()

    def restore() -> None:
        for hooks, saved in held:
            hooks.update(saved)

    return undone(clear, restore)


class Transform:
    """One part's transformed tensor. It may have been expanded, so repeated slices count as one."""

    def __init__(self, source: Transformed) -> None:
        self._edge, self.values = source.edge, source.values
        self._parameters = source.leaves
        repeats = [self._find_repeats(axis) for axis in range(self.values.ndim)]
        self._firsts, self._groups = [x[0] for x in repeats], [x[1] for x in repeats]
        shape = tuple(map(len, self._firsts))
        self.identity = Identity(source.parameters, shape, self.values.dtype, self.digest(shape))

    def _grad(
        self,
        edges: Iterable[Tensor | GradientEdge],
        grads: Iterable[Tensor],
        inputs: Iterable[Tensor],
        creates_graph: bool = False,
    ) -> Any:
        with without_hooks(self._parameters), without_autocast():
            return compat.start_of_backward(
                tuple(edges),
                tuple(grads),
                True,
                creates_graph,
                tuple(inputs),
                True,
                accumulate_grad=False,
            )

    def _digest_of(self, grad: Tensor) -> bytes:
        digest = hashlib.sha256()
        for each in map(whole, self._grad([self._edge], [grad], self._parameters)):
            with bookkeeping():
                digest.update(b"" if each is None else _bits(each).cpu().numpy().data)
        return digest.digest()

    @functools.cached_property
    def _slopes(self) -> list[Tensor]:
        """Return the derivative along one direction, which tells apart slices of equal values."""
        with contextlib.suppress(RuntimeError), torch.enable_grad():  # no second derivative
            grad = torch.zeros_like(self.values, requires_grad=True)
            found = self._grad([self._edge], [grad], self._parameters, True)
            found = [x for x in found if x is not None and x.requires_grad]
            directions = [_probe(x.shape, x, seed) for seed, x in enumerate(found, 1)]
            return [whole(x) for x in self._grad(found, directions, [grad]) if x is not None]
        return []

    def _find_repeats(self, axis: int) -> tuple[Array, Array]:
        every = np.arange(self.values.shape[axis])
        for uses_slopes in (False, True) if len(every) > 1 else ():
            firsts, groups = _classes([self.values, *(self._slopes if uses_slopes else [])], axis)
            if len(firsts) == len(every):
                break
            probe = _probe(self.values.shape, self.values)
            with bookkeeping():
                rotated = probe[(*[slice(None)] * axis, _rotation(groups))]
            if self._digest_of(probe) == self._digest_of(rotated):
                return firsts, groups
        return every, every

    def _with_repeats(self, prefix: Tensor) -> Tensor:
        """Put a gradient at the first of each group of slices, with zeros elsewhere."""
        if prefix.shape == self.values.shape:
            return prefix
        with bookkeeping():
            out = self.values.new_zeros(self.values.shape)
            out[np.ix_(*(x[:n] for x, n in zip(self._firsts, prefix.shape, strict=True)))] = prefix
            return out

    def digest(self, shape: Sequence[int]) -> bytes:
        return self._digest_of(self._with_repeats(_probe(shape, self.values)))

    def send_back(self, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            map(whole, self._grad([self._edge], [self._with_repeats(grad)], self._parameters))
        )

    def distinct_cells(self, where: Tensor) -> Tensor:
        """Turn cells of the tensor as it was computed into cells of its distinct slices."""
        if self.identity.shape == self.values.shape:
            return where
        device = self.values.device
        table = cells.listed(cells.whole(self.identity.shape), device)[np.ix_(*self._groups)]
        where = cells.listed(where, device)
        return table.reshape(-1)[where].masked_fill_(where == cells.NOWHERE, cells.NOWHERE)
