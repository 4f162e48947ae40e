"""Every CUDA kernel, by name."""

import importlib
import itertools
import pkgutil

import reprosum._core.elementwise
import reprosum.cuda
from reprosum._core.elementwise.chains import CHAINS, adam
from reprosum._core.elementwise.formula import FORMULAS
from reprosum._core.elementwise.pooled import ROW_FORMULAS
from reprosum.cuda import chains, elementwise, layers
from reprosum.cuda.runtime.jit import Kernel
from reprosum.cuda.scatter import quick_adds


def _members(package):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        yield from vars(importlib.import_module(module.name)).values()


DECLARED = {x.name: x for x in _members(reprosum.cuda) if isinstance(x, Kernel)}
list(_members(reprosum._core.elementwise))  # importing a module registers its formulas
_FORMS = itertools.product([True, False], quick_adds.SOURCES, quick_adds.INDICES)
KERNELS = DECLARED | {
    kernel.name: kernel
    for kernel in (
        *itertools.starmap(quick_adds.kernel_of, _FORMS),
        *map(elementwise.kernel_of, FORMULAS.values()),
        *map(chains.kernel_of, [x for x in CHAINS if x is not adam]),
        chains.kernel_for_lists(adam),
        *map(layers.kernel_of, ROW_FORMULAS),
    )
}
