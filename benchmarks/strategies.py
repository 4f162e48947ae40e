"""What each of the CPU's special strategies buys: one call with it, and with it turned off."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import reprosum as rs
import reprosum.torch as rt
from benchmarks.harness import Call, best_time, draw, print_row, require_same_bits
from reprosum._api import usual
from reprosum._engine.accumulator import BufferedSums, Sums
from reprosum.cpu import elementwise
from reprosum.cpu.accumulator import strategy as accumulator
from reprosum.cpu.common import schedule
from reprosum.cpu.matmul import direct, ladder, levels, retrying, sliced, thin, zeros
from reprosum.cpu.matmul import strategy as products
from reprosum.cpu.runtime import pool
from reprosum.cpu.scatter import dense, few
from reprosum.cpu.scatter import strategy as scatter
from reprosum.cpu.statistics import moments, prefixes
from reprosum.cpu.sums import passes
from reprosum.torch._mode import adam
from reprosum.torch._ops import weighted
from reprosum.torch._ops.nn import attention, convolution, losses, lstm_cell
from reprosum.torch._ops.random import draws as randomness
from reprosum.torch._ops.reductions import distances, statistics
from reprosum.torch._ops.reductions import products as factors
from tests.routes import patched

Patch = tuple[Any, str, Any]

_NEVER, _nll_loss = 1 << 62, torch.nn.functional.nll_loss
_BLAS: Patch = ladder, "RIVALS_BLAS", False
_NOT_THIN: Patch = thin, "MIN_COLUMNS", _NEVER


def _scatter(terms: int, cells: int, columns: tuple[int, ...] = (), hub: float = 0) -> Call:
    rng = np.random.default_rng(0)
    index = np.where(rng.random(terms) < hub, 0, rng.integers(0, cells, terms))
    return partial(rs.scatter, draw("normal", (terms, *columns), "f4"), index, 0, cells)


def _product(rows: int, length: int, columns: int, dtype: str) -> Call:
    a, b = draw("normal", (rows, length), dtype), draw("normal", (length, columns), dtype, 1)
    return partial(rs.matmul, a, b)


def _by_its_inverse(side: int) -> Call:
    a = draw("normal", (side, side), "f8")
    return partial(rs.matmul, a, np.linalg.inv(a))


def _reduction(function: Any, shape: tuple[int, ...], dtype: str = "f4", **options: Any) -> Call:
    return partial(function, draw("normal", shape, dtype), **options)


def _after_torch() -> Call:
    x = torch.from_numpy(draw("normal", 10**6, "f4"))
    return lambda: rs.sum(x.neg())


def _in_mode(call: Call) -> Any:
    with rt.reproducible():
        return call()


def _adam_step(weight: torch.Tensor, grad: torch.Tensor) -> Any:
    weight = weight.clone()
    weight.grad = grad
    torch.optim.AdamW([weight]).step()
    return weight


def _in_mode_on(function: Any, *shapes: tuple[int, ...], **options: Any) -> Call:
    return partial(_in_mode, partial(function, *map(torch.randn, shapes), **options))


def _gradient(function: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(function(*leaves), leaves, x)[0]


def _dropout(x: torch.Tensor) -> torch.Tensor:
    torch.default_generator.manual_seed(0)
    return torch.dropout(x, 0.1, True)


def _lstm(x: torch.Tensor, weight: torch.Tensor) -> Any:
    return torch.lstm(x, (x[:1], x[:1]), (weight, weight), False, 1, 0.0, True, False, False)[0]


def _few_in_place() -> Call:
    table, terms = np.zeros(10**7, "f4"), draw("normal", 1000, "f4")
    index = np.random.default_rng(0).integers(0, len(table), len(terms))

    def call() -> Any:
        table[index] = 0
        return rs.index_add_(table, 0, index, terms)[index]

    return call


def _triangles() -> Call:
    a, b = np.tril(draw("normal", (2, 512, 512), "f4"))
    return partial(rs.matmul, a, b)


def _by_sparse() -> Call:
    is_filled = np.random.default_rng(0).random((2700, 1400)) < 0.01
    return partial(rs.matmul, draw("normal", (64, 2700), "f4"), is_filled.astype("f4"))


def _of_sparse() -> Call:
    is_filled = np.random.default_rng(0).random((2700, 1400)) < 0.01
    return partial(rs.matmul, is_filled.astype("f4"), draw("normal", (1400, 64), "f4"))


def _constant_rows() -> Call:
    return partial(rs.var, np.repeat(draw("normal", (1000, 1), "f8"), 1000, 1), 1)


def _bags(table: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(512 * 40).view(512, 40) * 7919 % len(table)
    return torch.nn.functional.embedding_bag(rows, table)


def _repeated(function: Any, x: torch.Tensor) -> Any:
    return [function(x) for _ in range(100)][-1]


def _sharp() -> Call:
    shares = (20 * torch.from_numpy(draw("normal", (512, 512), "f4"))).softmax(1).numpy()
    return partial(rs.matmul, shares, shares.T)


def _attend(x: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def _accumulated(x: Any) -> Any:
    return rs.Accumulator(x.shape[1:]).add(x).result()


def _gradients(x: Any) -> Any:
    sums = BufferedSums(Sums.of_nothing(x, x.shape[1:], False, 0))
    for row in x:
        sums.add(row)
    return sums.result(x.dtype, 1)


# A strategy and its case: (how to build the call, the patch that turns it off, others for both).
STRATEGIES: dict[str, tuple[Any, ...]] = {
    "Usual arguments: dot of 1,000": (
        lambda: partial(rs.dot, *draw("normal", (2, 1000), "f8")),
        (usual, "product", lambda *_: None),
    ),
    "Usual arguments: 100 times nll_loss of 32 x 10": (
        partial(
            _in_mode_on,
            partial(_repeated, partial(_nll_loss, target=torch.arange(32) % 10)),
            (32, 10),
        ),
        (losses, "_is_plain_mean", lambda *_: False),
    ),
    "Skipping zeros: 2700 x 1400, 1% filled, by 1400 x 64": (_of_sparse, (zeros, "COST", 1 << 20)),
    "The screen: var of 1,000 constant rows": (_constant_rows, (moments, "SCREENS", 0)),
    "One kernel: cumprod of 1000 x 1000": (
        partial(_in_mode_on, torch.cumprod, (1000, 1000), dim=1),
        (statistics, "FUSED_FROM", _NEVER),
    ),
    "Tables: scatter 1e7 into 1e5": (partial(_scatter, 10**7, 10**5), (dense, "NARROW", 0)),
    "Sorting by cell: scatter 1e5 x 64 into 1e4": (
        partial(_scatter, 10**5, 10**4, (64,)),
        (dense, "NARROW", _NEVER),
    ),
    "Named cells only: scatter 1,000 into 1e7": (
        partial(_scatter, 1000, 10**7),
        (scatter, "SPARSE_FROM", _NEVER),
    ),
    "A hash of cells: 1,000 into 1e7 in place": (
        _few_in_place,
        (few, "MAX_TERMS", 0),
    ),
    "The inexact flag: scatter 1e4 x 128 into 2,000": (
        partial(_scatter, 10**4, 2000, (128,)),
        (passes, "ARE_PLAIN_SUMS_TRIED", 0),
    ),
    "Pieces: sum of 3e7": (
        partial(_reduction, rs.sum, (3 * 10**7,)),
        (schedule, "MIN_PIECE", _NEVER),
    ),
    "Across outputs: sum 4096 x 4096, axis 0": (
        partial(_reduction, rs.sum, (4096, 4096), axis=0),
        (passes, "MIN_COLUMNS", _NEVER),
    ),
    "Unstaged runs: sum of 1e7, fold=3": (
        partial(_reduction, rs.sum, (10**7,), "f8", fold=3),
        (passes, "UNSTAGED_FROM", _NEVER),
    ),
    "Pieces: cumsum of 1e7": (
        partial(_reduction, rs.cumsum, (10**7,)),
        (prefixes, "MOST_PIECES", 1),
    ),
    "Direct products: matmul 1 x 2048 x 2048": (
        partial(_product, 1, 2048, 2048, "f4"),
        (ladder, "DIRECT_USES", 0),
        _NOT_THIN,
    ),
    "Quick estimate: the same": (
        partial(_product, 1, 2048, 2048, "f4"),
        (direct, "QUICK_FROM", _NEVER),
        _NOT_THIN,
    ),
    "Thin products: the same": (partial(_product, 1, 2048, 2048, "f4"), _NOT_THIN),
    "Our gemm, not BLAS: float32 256^3": (partial(_product, 256, 256, 256, "f4"), _BLAS),
    "Our gemm, not BLAS: float32 1024^3": (partial(_product, 1024, 1024, 1024, "f4"), _BLAS),
    "Our gemm, not BLAS: float64 1024^3": (partial(_product, 1024, 1024, 1024, "f8"), _BLAS),
    "Chunks for BLAS: 128 x 65536 x 128": (
        partial(_product, 128, 65536, 128, "f4"),
        (sliced, "CHUNK", _NEVER),
        _BLAS,
    ),
    "Higher levels: float64 400^3 by its inverse": (
        partial(_by_its_inverse, 400),
        (levels, "MAX_LEVEL", 0),
    ),
    "A look ahead: float64 512^3 by its inverse": (
        partial(_by_its_inverse, 512),
        (levels, "LOOK_AHEAD_FROM", _NEVER),
    ),
    "Patterns: 512^3, two lower triangles": (
        _triangles,
        (retrying, "LINES_A_RETRY", 0),
    ),
    "Magnitudes: a sharp softmax of 512^2 by its transpose": (
        _sharp,
        (levels, "_level_for_sample", lambda *_: None),
    ),
    "Turning: 64 x 2700 by 2700 x 1400, 1% filled": (
        _by_sparse,
        (products, "SPARSE_FROM", _NEVER),
    ),
    "Condensing: Accumulator.add of 1e5 x 64": (
        partial(_reduction, _accumulated, (10**5, 64)),
        (accumulator, "MANY_ROWS", _NEVER),
    ),
    "A float64 a cell: 8 gradients of 1e6": (
        partial(_reduction, _gradients, (8, 10**6)),
        (BufferedSums, "add", lambda self, x: self.sums.add(x)),
    ),
    "One kernel: a first AdamW step of 1e6": (
        partial(_in_mode_on, _adam_step, (10**6,), (10**6,)),
        (adam, "_fits", lambda _: False),
    ),
    "Brackets: tanh of 1e6": (
        partial(_in_mode_on, torch.tanh, (10**6,)),
        (elementwise, "BRACKETS_FROM", _NEVER),
    ),
    "Fused dropout: 256 x 96": (
        partial(_in_mode_on, _dropout, (256, 96)),
        (randomness, "key_for_positions", lambda: None),
    ),
    "One node a cell: LSTM of 50 x 8 x 64, with gradients": (
        partial(_in_mode_on, partial(_gradient, _lstm), (50, 8, 64), (256, 64)),
        (lstm_cell, "try_fused", lambda *_: None),
    ),
    "Blocks: causal attention, 4 heads of 2,048": (
        partial(_in_mode_on, _attend, (4, 2048, 64)),
        (attention, "BLOCKS_FROM", _NEVER),
    ),
    "One kernel: cdist of 300 x 300 x 128": (
        partial(_in_mode_on, torch.cdist, (300, 128), (300, 128)),
        (distances, "BLOCKS_FROM", _NEVER),
    ),
    "Rows without gathering: embedding_bag, 512 bags of 40": (
        partial(_in_mode_on, _bags, (10**5, 64)),
        (weighted, "FUSED_FROM", _NEVER),
    ),
    "Windows by rows: 3x3 convolution of (16, 32, 32, 32) in 8 groups": (
        partial(_in_mode_on, torch.conv2d, (16, 32, 32, 32), (32, 4, 3, 3), groups=8),
        (convolution, "_has_longer_rows", lambda *_: False),
    ),
    "No windows: depthwise 3x3 of (16, 32, 32, 32)": (
        partial(_in_mode_on, torch.conv2d, (16, 32, 32, 32), (32, 1, 3, 3), groups=32),
        (convolution, "DEPTHWISE_FROM", _NEVER),
    ),
    "One kernel: prod of the rows of 700 x 700": (
        partial(_in_mode_on, torch.prod, (700, 700), dim=1),
        (factors, "FUSED_FROM", _NEVER),
    ),
    "torch's threads: neg, then a sum of 1e6": (_after_torch, (pool, "PARALLEL", 0)),
}


def _race(name: str, build: Callable[[], Call], off: Patch, *shared: Patch) -> None:
    call = build()
    with patched(*shared):
        wanted, ours = call(), best_time(call)
        with patched(off):
            require_same_bits(call(), wanted)
            without = best_time(call)
        print_row(name, min(ours, best_time(call)), "without", without, 0.8)


RUNS = {f"strategy, {name}": partial(_race, name, *rest) for name, rest in STRATEGIES.items()}
