"""Ctrl-C can land between any two lines, and in a notebook the process lives on."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from reprosum._libraries.torch import compat

Function = TypeVar("Function", bound=Callable[..., Any])


def end_abandoned_blocks(error: BaseException) -> None:
    """Close each generator that an interrupt in contextlib left open on the traceback."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.__file__:
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


def mend(error: BaseException, had_grad: bool, modes: int) -> None:
    """Put back the thread's grad mode and its stack of modes after an exception."""
    end_abandoned_blocks(error)
    torch.set_grad_enabled(had_grad)
    while compat.count_modes() > modes:
        compat.pop_mode(None)


def mended(function: Function) -> Function:
    """Decorate a way into our code, so that an exception leaves the thread's settings unchanged."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        had_grad, modes = torch.is_grad_enabled(), compat.count_modes()
        try:
            return function(*arguments, **options)
        except BaseException as error:
            mend(error, had_grad, modes)
            raise

    return guarded  # type: ignore[return-value]


def finish(step: Callable[..., None], *arguments: Any) -> None:
    """Run a step to its end, even if it is interrupted. Repeating it must do no harm."""
    try:
        step(*arguments)
    except BaseException:
        step(*arguments)
        raise


def undone(do: Callable[[], None], undo: Callable[[], None]) -> Iterator[None]:
    """Run `do`, yield, and run `undo`, which must cope with any part of `do` and with a repeat."""
    try:
        do()
        yield
        undo()
    except BaseException:
        undo()
        raise
