"""Times the host's share of a GPU call, over a driver that does nothing.

Usage: python -m benchmarks.gpu_host. The tensors and their allocator are the CPU's.

Nothing is remembered about a shape, so a call with a new one takes the same time.
"""

from collections.abc import Iterator
from functools import partial

import torch

import reprosum as rs
from benchmarks.harness import Call, best_time, print_row
from tests.gpu_emulator import emulated_gpu

_H100 = 132  # multiprocessors


def _calls() -> Iterator[tuple[str, Call, float | None]]:
    x, index = torch.ones(10**6), torch.zeros(10**6, dtype=torch.int64)
    rows, entries, weight = x.view(-1, 64), index[: 10**6 // 64], torch.ones(64, 64)
    cells, table = torch.zeros(10**4), torch.zeros(1000, 64)
    expanded, offsets = entries[:, None].expand(rows.shape), index[:1000]
    yield "sum", partial(rs.sum, x), 15
    yield "sum over an axis", partial(rs.sum, rows, 0), 15
    yield "scatter_add", partial(rs.scatter_add, cells, 0, index, x), 25
    yield "scatter_add_", partial(rs.scatter_add_, cells, 0, index, x), 25
    yield "scatter_add_, rows of 64", partial(rs.scatter_add_, table, 0, expanded, rows), 25
    yield "index_add, rows of 64", partial(rs.index_add, table, 0, entries, rows), 25
    yield "scatter mean, rows of 64", partial(rs.scatter, rows, entries, 0, 1000, "mean"), 25
    yield "segment_csr", partial(rs.segment_csr, x, offsets), 25
    yield "var", partial(rs.var, rows, 1), None
    yield "matmul, its gemm included", partial(rs.matmul, rows[:64], weight), None


def main() -> None:
    torch.set_num_threads(1)
    one = torch.ones(1)
    with emulated_gpu(multiprocessors=_H100, stub="idle") as gpu, gpu.tensors(is_checked=False):
        for name, call, target in _calls():
            call()
            times = [best_time(each) for each in (partial(torch.add, one, one), call) * 2]
            ours, theirs = min(times[1::2]), min(times[::2])
            print_row(f"GPU host time, {name}", ours, "`torch.add` of one element", theirs, target)


if __name__ == "__main__":
    main()
