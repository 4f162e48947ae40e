"""The calls to sweep: torch's OpInfo samples, and our own for the ops that those leave out."""

import random
import zlib
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.op_infos import OPS
from tests.sweep.extras import EXTRAS

MOST_ELEMENTS = 20_000
NAMES = [*OPS, *EXTRAS]
# Their results hold memory that was never written.
UNWRITTEN = "empty", "new_empty", "resize_", "resize_as_"


class Case(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    has_gradients: bool

    def function(self, *arguments, **options):
        out = (EXTRAS.get(self.name) or OPS[self.name])(*arguments, **options)
        return out.zero_() if self.name.startswith(UNWRITTEN) else out


def _of_op_info(name, dtype):
    op = OPS[name]
    if not op.supports_dtype(dtype, "cpu"):
        return []
    has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    return [
        Case(name, (sample.input, *sample.args), sample.kwargs, has_gradients)
        for sample in op.sample_inputs("cpu", dtype, requires_grad=has_gradients)
    ]


def _size(case):
    given = tree_leaves((case.arguments, case.options))
    return sum(x.numel() for x in given if isinstance(x, torch.Tensor))


def cases_of(name, dtype, most=None):
    torch.manual_seed(0)
    if name in EXTRAS:
        x = torch.randn(6, 4, 5, dtype=dtype, requires_grad=True)
        return [Case(name, (x,), {}, True)]
    found = [case for case in _of_op_info(name, dtype) if _size(case) <= MOST_ELEMENTS]
    if most is None or len(found) <= most:
        return found
    # Many samples are empty or 0-d, and could show nothing.
    found.sort(key=_size)
    larger = found[-max(len(found) // 2, most) :]
    return random.Random(zlib.crc32(f"{name} {dtype}".encode())).sample(larger, most)
