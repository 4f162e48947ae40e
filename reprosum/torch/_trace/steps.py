"""Records a line after each optimiser's step."""

import contextlib
import functools
import hashlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from reprosum._libraries.torch import compat
from reprosum._traces.file import StepRecord
from reprosum.torch._host.dispatch_keys import untraced
from reprosum.torch._host.dtensors import local
from reprosum.torch._trace import checksums

# With more parameters than this, neighbours share a hash. It is part of the format.
MOST_HASHES = 128


def _own_count(optimiser: torch.optim.Optimizer) -> int | None:
    """A parameter that had no gradient in some steps has counted fewer."""
    holders = *optimiser.param_groups, *optimiser.state.values()
    counts = [x["step"] for x in holders if isinstance(x, dict) and "step" in x]
    counts = [x if type(x) is Tensor else local(x) for x in counts]
    with compat.without_python_dispatch():
        if counts and all(isinstance(x, Tensor) and x.is_cuda for x in counts):
            counts = [torch.stack([x.to(counts[0].device) for x in counts]).max()]  # one wait
        return int(max(map(float, counts))) if counts else None


def _is_inside_another_step(frame: FrameType | None) -> bool:
    """Say whether one optimiser is stepping another, or itself through super()."""
    assert frame is not None
    code, frame = frame.f_code, frame.f_back
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


class _Steps:
    def __init__(self, record: Callable[[StepRecord], None]) -> None:
        self._record, self._process = record, os.getpid()
        self._modules: weakref.WeakKeyDictionary[torch.nn.Module, None] = (
            weakref.WeakKeyDictionary()
        )
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._names: dict[str, list[str]] = {}
        # The modules that run before the first step give the parameters their names.
        self.module_hook = register_module_forward_pre_hook(self._note)

    def _note(self, module: torch.nn.Module, _: Any) -> None:
        self._modules[module] = None

    def _names_of(self, optimiser: torch.optim.Optimizer, starts: list[int]) -> list[str]:
        known: dict[int, str] = {}
        for module in self._modules:  # an outer one is called first
            for name, x in module.named_parameters(type(module).__name__):
                known.setdefault(id(x), name)
        names: list[str] = []
        for group in optimiser.param_groups:
            for x, given in itertools.zip_longest(group["params"], group.get("param_names", ())):
                names.append(given or known.get(id(x), f"parameter {len(names)} of the optimiser"))
        runs = [names[a:b] for a, b in itertools.pairwise([*starts, len(names)])]
        return [
            x[0] if len(x) == 1 else f"one of the {len(x)} from {x[0]} to {x[-1]}" for x in runs
        ]

    def after_step(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if os.getpid() != self._process or _is_inside_another_step(sys._getframe(1)):
            return
        self.module_hook.remove()
        parameters = [x for group in optimiser.param_groups for x in group["params"]]
        self._counts[optimiser] = self._counts.get(optimiser, 0) + 1
        with untraced(), compat.without_torch_function():
            number, sums = _own_count(optimiser), checksums.of_parameters(parameters)
            layout = _layout(tuple((x.dtype, x.shape) for x in parameters))
        size = -(-len(parameters) // MOST_HASHES)
        starts = list(range(0, len(parameters), size or 1))
        data = sums.astype("<i8").tobytes()
        hashes = [_hash(data[8 * at : 8 * (at + size)]) for at in starts]
        if is_new := layout not in self._names:
            self._names[layout] = self._names_of(optimiser, starts)
        number = self._counts[optimiser] if number is None else number
        self._record(StepRecord(number, layout, hashes, self._names[layout] if is_new else []))


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


@functools.lru_cache(8)
def _layout(forms: tuple[tuple[torch.dtype, torch.Size], ...]) -> str:
    return _hash(repr([(dtype, *shape) for dtype, shape in forms]).encode())


@contextlib.contextmanager
def recorded(record: Callable[[StepRecord], None]) -> Iterator[None]:
    steps = _Steps(record)
    with steps.module_hook, register_optimizer_step_post_hook(steps.after_step):
        yield
