"""Identifies the source that a cached kernel was compiled from."""

import functools
import hashlib
import importlib.util
import pkgutil
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

_ROOT = Path(__file__).parents[2]
_FORMULAS = "reprosum._core.elementwise"


def _described(x: Any) -> Any:
    """Return what a code object does. Comments and line numbers play no part."""
    if isinstance(x, CodeType):
        names = x.co_names, x.co_varnames, x.co_freevars, x.co_argcount
        return x.co_code, names, [_described(each) for each in x.co_consts]
    return sorted(map(repr, x)) if isinstance(x, frozenset) else x


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """Return a module's digest, and the names of the modules of ours that it may import."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    if not path.is_file():
        return b"", []
    code = SourceFileLoader(module, str(path)).get_code(module)
    assert code
    found = [name for name in code.co_names if name.startswith("reprosum.")]
    packages = [name for name in found if _ROOT.joinpath(*name.split(".")).is_dir()]
    found += [
        f"{each}.{name}" for each in packages for name in code.co_names if name.isidentifier()
    ]
    return hashlib.sha256(repr(_described(code)).encode()).digest(), found


@functools.cache
def _digest(*modules: str) -> bytes:
    reached, waiting = set(modules), list(modules)
    while waiting:
        new = set(_read(waiting.pop())[1]) - reached
        reached, waiting = reached | new, [*waiting, *new]
    return hashlib.sha256(b"".join(_read(module)[0] for module in sorted(reached))).digest()


def source_digest(function: Callable[..., Any], compiler: str) -> bytes:
    """Hash the code of a kernel's module and of its compiler's, and all that they import.

    A kernel that is a closure was made from a formula, so it depends on those too.
    """
    found = pkgutil.iter_modules([_ROOT.joinpath(*_FORMULAS.split("."))], f"{_FORMULAS}.")
    formulas = [each.name for each in found] if function.__closure__ else []
    return _digest(function.__module__, compiler, *formulas) + importlib.util.MAGIC_NUMBER
