"""Every name that we take from outside Numba's public API, since any release may move one.

pipeline.py and cpu/runtime/linking.py also rely on how the classes here work inside.
"""

# ruff: noqa: F401

from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.callconv import excinfo_ptr_t
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.registry import cpu_target
from numba.core.target_extension import current_target
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.misc.appdirs import AppDirs
from numba.np.numpy_support import as_dtype
