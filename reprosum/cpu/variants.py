"""Lists the variants of our kernels, and compiles any one of them by its description."""

import importlib
import itertools
import os
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from reprosum._core import elementwise as formulas
from reprosum._core.elementwise.brackets import BRACKETS
from reprosum._core.elementwise.chains import CHAINS
from reprosum._core.elementwise.formula import FORMULAS
from reprosum._core.elementwise.pooled import ROW_FORMULAS
from reprosum._core.encoding import Encoding
from reprosum._core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from reprosum._jobs.dtypes import encoding_of
from reprosum.cpu import chains, elementwise
from reprosum.cpu.common.layout import SHORT_POSITIONS
from reprosum.cpu.layers import softmax
from reprosum.cpu.runtime import notice
from reprosum.cpu.runtime.jit import Kernel
from reprosum.cpu.runtime.views import decoded

Job = tuple[str, Any]  # a kernel as "module:name" and its key, or a family of kernels and which

HALVES = {"float16": FLOAT16, "bfloat16": BFLOAT16}
_INTEGERS = [encoding_of(np.dtype(name)) for name in ("int64", "int32", "uint8", "bool")]


def _modules(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(each.name) for each in found]


def kernels() -> dict[str, Kernel]:
    return {
        f"{module.__name__}:{name}": each
        for module in _modules(sys.modules[__package__])
        for name, each in vars(module).items()
        if isinstance(each, Kernel) and each.function.__module__ == module.__name__
    }


def jobs(halves: Iterable[str] = ()) -> list[Job]:
    """List the variants for int64 indices, float32, float64 and these 16-bit types."""
    floats = [Encoding("f", *each) for each in (FLOAT32, FLOAT64, *map(HALVES.__getitem__, halves))]
    choices: dict[str, list[Any]] = dict.fromkeys(("source", "factor", "result"), floats)
    choices.update(index=_INTEGERS[:1], position=[decoded(SHORT_POSITIONS)])
    found: list[Job] = []
    for name, each in kernels().items():
        keys = itertools.product(*(choices[slot] for slot in each.slots))
        found += [(name, key[0] if len(key) == 1 else key) for key in keys]
        if each is elementwise.load_block:
            found += [(name, key) for key in _INTEGERS]
    _modules(formulas)
    narrow = [each for each in floats if each.format != FLOAT64]
    found += [("bracket", (formula.name, each)) for formula in BRACKETS for each in narrow]
    found += [("chain", (at, each)) for at in range(len(CHAINS)) for each in floats[:2]]
    found += [("rows", (at, each)) for at in range(len(ROW_FORMULAS)) for each in floats]
    return found + [("formula", name) for name in FORMULAS]


def start_worker() -> None:
    os.environ[notice.SILENCER] = "1"
    _modules(formulas)


def compile_job(name: str, key: Any) -> None:
    if name == "formula":
        elementwise.compiled(FORMULAS[key])
    elif name == "bracket":
        elementwise.bracketed(FORMULAS[key[0]])[key[1]]
    elif name == "chain":
        chains.kernel_of(CHAINS[key[0]])[key[1]]
    elif name == "rows":
        softmax.kernel_of(ROW_FORMULAS[key[0]])[key[1]]
    else:
        pkgutil.resolve_name(name)[key]
