"""Across ranks, micro-batches and chunks. Each prints its own rows."""

import itertools
import sys
import time
from collections.abc import Callable

import dask.array as da
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import reprosum as rs
import reprosum.torch as rt
from benchmarks.harness import best_time, peak_bytes, print_row, require_same_bits
from tests.launcher import launch


def time_all_reduce() -> list[float]:
    terms = torch.randn(2, 25_000_000 // 4, generator=torch.Generator().manual_seed(0))
    own = terms[dist.get_rank()]
    require_same_bits(rt.all_reduce(own.clone()), terms[0] + terms[1])
    times: dict[Callable, list[float]] = {rt.all_reduce: [], dist.all_reduce: []}
    for _ in range(25):
        for function, taken in times.items():
            x = own.clone()
            dist.barrier()
            start = time.perf_counter()
            function(x)
            dist.barrier()
            taken.append(time.perf_counter() - start)
    return [float(np.median(taken)) for taken in times.values()]


def all_reduce() -> None:
    ours, theirs = launch("benchmarks.distributed:time_all_reduce", 2)[0]
    print_row("all_reduce of 25 MB of float32, 2 ranks", ours, "gloo", theirs, 2)


def _encoder() -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(8000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 8000)
    )
    return model, lambda: torch.randint(8000, (4, 64))


def _convolutional() -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    widths, layers = [3, 64, 128, 256, 256], list[nn.Module]()
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, 2), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)), lambda: torch.randn(
        8, 3, 32, 32
    )


def _race_gradients(name: str, model: nn.Module, draw: Callable[[], torch.Tensor]) -> None:
    parameters = list(model.parameters())
    grads = rt.GradAccumulator(parameters)
    for _ in range(8):
        logits = model(draw()).flatten(0, -2)
        nn.functional.cross_entropy(logits, torch.randint(10, logits.shape[:1])).backward()
        last = [parameter.grad for parameter in parameters]
        grads.add()
    totals = [grad.clone() for grad in last]

    def ours() -> None:
        for parameter, grad in zip(parameters, last, strict=True):
            parameter.grad = grad
        grads.add()

    def theirs() -> None:
        for total, grad in zip(totals, last, strict=True):
            total += grad

    count = sum(parameter.numel() for parameter in parameters)
    held = sum(map(sys.getsizeof, grads._sums.values())) / count
    name = f"GradAccumulator.add, {name} of {count / 1e6:.1f}M ({held:.0f} bytes each; at most 40)"
    print_row(name, best_time(ours), "grad += g", best_time(theirs), 8)


def gradients() -> None:
    torch.manual_seed(0)
    _race_gradients("transformer", *_encoder())
    _race_gradients("conv net", *_convolutional())


def time_dask() -> tuple[float, float, float]:
    """Each chunk is a new copy of one that is in memory, as reading a cached file would give."""
    rs.set_num_threads(2)
    chunk = np.random.default_rng(0).standard_normal(10**7)
    x = da.map_blocks(
        lambda block_id=None: chunk.copy(), chunks=((len(chunk),) * 100,), meta=chunk[:0]
    )
    require_same_bits(
        rs.sum(x).compute(num_workers=2), rs.sum(np.broadcast_to(chunk, (100, len(chunk))))
    )
    ours, theirs = (
        best_time(lambda y=lazy: y.compute(num_workers=2), 4) for lazy in (rs.sum(x), x.sum())
    )
    return ours, theirs, peak_bytes() / 1e9


def dask_sum() -> None:
    ((ours, theirs, peak),) = launch("benchmarks.distributed:time_dask", 1)
    print_row(f"Dask sum of 8 GB (peak {peak:.1f} GB; at most 2)", ours, "Dask", theirs, 1.5)


RUNS = {"all_reduce": all_reduce, "GradAccumulator": gradients, "Dask": dask_sum}
