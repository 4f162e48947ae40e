"""Counts a training step's launches and waits, and times its host's share. No kernel runs.

Usage: python -m benchmarks.gpu_steps [--each], where that lists the launches by name.

Each op of torch's counts as one launch, as does each `_foreach` op, dropout and attention. That is
the least that a GPU could take.
"""

import collections
import contextlib
import ctypes
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional

import reprosum.torch as rt
from benchmarks import steps
from benchmarks.harness import show
from reprosum._libraries.torch.cuda_tensors import TorchGpu
from reprosum.cuda import losses
from reprosum.cuda.runtime import driver
from reprosum.cuda.runtime.jit import Kernel
from reprosum.torch._mode.dispatch import Dispatcher
from reprosum.torch._mode.routes import BUILT_FROM_OPS
from tests import models
from tests.gpu_emulator import emulated_gpu
from tests.gpu_emulator.torch_graphs import tallied

MODELS: dict[str, Callable[[], steps.Built]] = {
    "GCN, the size of Cora": lambda: steps.citations("GCN", 16),
    "BERT, 3 layers of 96": lambda: models.bert(8, 32, width=96, layers=3, vocabulary=2000),
    "Llama, 4 layers of 256": steps.llama,
}
_H100 = 132  # multiprocessors


class Counts(NamedTuple):
    launches: collections.Counter[str]
    waits: collections.Counter[str]


def _step(model: Any, loss: Any, optimiser: Any, foreach: bool | None) -> None:
    optimiser.zero_grad()
    loss().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
    optimiser.step()


def _counted(name: str, foreach: bool | None, between: Callable[[], None]) -> tuple[Counts, Any]:
    torch.manual_seed(0)
    model, loss = MODELS[name]()
    given = model, loss, torch.optim.AdamW(model.parameters(), foreach=foreach), foreach
    _step(*given)
    between()
    with tallied([state["step"] for state in given[2].state.values()]) as tally:
        _step(*given)
    return Counts(tally.launches, tally.waits), given


def by_torch(name: str) -> Counts:
    def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(x, p, True)[0] if p and training else x

    def attention(
        *given: Any, fused: Any = functional.scaled_dot_product_attention, **options: Any
    ) -> Any:
        return fused(*given, **options | {"dropout_p": 0.0})

    with mock.patch.multiple(functional, dropout=dropout, scaled_dot_product_attention=attention):
        return _counted(name, True, lambda: None)[0]


@contextlib.contextmanager
def idle_gpu() -> Iterator[Counts]:
    """Count what our code asks of the driver and of the library's gemm, and do none of it."""
    ours, buffer = Counts(collections.Counter(), collections.Counter()), bytearray(8192)

    def launch(stream: int, name: str, blocks: int, threads: int, pack: Any, given: Any) -> None:
        pack(buffer, *given)
        ours.launches[name] += 1

    def read(stream: int, host: int, address: int, size: int) -> None:
        ours.waits["a read of ours"] += 1
        ctypes.memset(host, 0, size)

    def fill(*_: Any) -> None:
        ours.launches["fill"] += 1

    def wait() -> None:
        ours.waits["a wait of ours"] += 1

    def pick(*given: Any, launch: Any = losses.pick) -> None:
        launch(*given)
        classes = given[3][0]
        ctypes.memset(classes.address, 0, classes.nbytes)  # torch will index with these

    with (
        mock.patch.object(losses, "pick", pick),
        emulated_gpu(multiprocessors=_H100) as gpu,
        gpu.tensors(is_checked=False),
        mock.patch.multiple(driver, launch=launch, read=read, fill=fill, wait_for_all_streams=wait),
        mock.patch.object(Kernel, "loaded_in", lambda kernel, _: kernel.name),
        mock.patch.object(TorchGpu, "multiply", lambda *_: ours.launches.update(["gemm"])),
    ):
        yield ours


def _host_time(given: Any) -> float:
    """Time a step, less the safe ops' kernels, which here run on the CPU."""
    in_torch = []

    def follow(mode: Any, op: Any, route: Any, *rest: Any, run: Any = Dispatcher.follow) -> Any:
        start, replaced = time.perf_counter(), mode.calls["replaced", route.name]
        out = run(mode, op, route, *rest)
        if route.way not in BUILT_FROM_OPS and mode.calls["replaced", route.name] == replaced:
            in_torch.append(time.perf_counter() - start)
        return out

    with mock.patch.object(Dispatcher, "follow", follow):
        start = time.perf_counter()
        _step(*given)
        return time.perf_counter() - start - sum(in_torch)


def in_the_mode(name: str, is_timed: bool = True) -> tuple[Counts, float]:
    with idle_gpu() as ours, rt.reproducible():
        torchs, given = _counted(name, None, lambda: [x.clear() for x in ours])
        found = Counts(*(a + b for a, b in zip(ours, torchs, strict=True)))
        return found, min(_host_time(given) for _ in range(20)) if is_timed else 0


def main(*options: str) -> None:
    print("\n| A step of | Launches | Gemms among them | torch's | Waits | torch's | Host time |")
    print("|---|---|---|---|---|---|---|")
    for name in MODELS:
        theirs, (ours, seconds) = by_torch(name), in_the_mode(name)
        launches = ours.launches.total(), ours.launches["gemm"], theirs.launches.total()
        row = name, *launches, ours.waits.total(), theirs.waits.total(), show(seconds)
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if "--each" in options:
            print(*ours, *theirs, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
