"""NumPy's adapter as torch.compile sees it: every call is a graph break.

Traced code may change an array's strides, and the engine hands kernels raw pointers.
"""

import copy
import inspect

import torch

from reprosum._libraries import numpy

LIBRARY = copy.copy(numpy.LIBRARY)
for _name, _method in inspect.getmembers(numpy.LIBRARY, inspect.ismethod):
    if not _name.startswith("_"):
        setattr(LIBRARY, _name, torch.compiler.disable(_method))
