"""Spares Numba the work of finishing each helper as if it would run alone.

Numba optimises and assembles every function that a kernel calls, then links its IR into the kernel
and optimises that again. Only the last of those is ever run.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from reprosum._core.machine import PORTABLE_NAMES
from reprosum._core.numba_internals import JITCodeLibrary, cpu_target


class _Helper(JITCodeLibrary):
    """Holds IR for others to link."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


@contextlib.contextmanager
def linking_only(body: str) -> Iterator[None]:
    """Treat a kernel's body and each portable function as helpers, under Numba's lock."""
    codegen, collects = cpu_target.target_context.codegen(), gc.isenabled()
    create, set_env = codegen.create_library, codegen.set_env

    def create_library(name: str, **options: Any) -> Any:
        is_helper = name == body or name in PORTABLE_NAMES
        return _Helper(codegen, name, **options) if is_helper else create(name, **options)

    def set_env_if_assembled(name: str, environment: Any) -> None:
        if codegen._engine.is_symbol_defined(name):
            set_env(name, environment)

    vars(codegen).update(create_library=create_library, set_env=set_env_if_assembled)
    gc.disable()  # compiling makes many objects, and each collection would walk torch's too
    try:
        yield
    finally:
        del codegen.create_library, codegen.set_env
        if collects:
            gc.enable()
