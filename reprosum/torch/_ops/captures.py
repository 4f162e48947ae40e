"""What the rules need while a CUDA graph is captured: then no value may cross to or from the host.

Whatever the host supplies, random keys above all, goes into buffers that the graph only reads.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.cuda import CUDAGraph

from reprosum._libraries.torch import compat
from reprosum._libraries.torch.tensors import to_numpy, view_of
from reprosum.torch._host import patches

Key = tuple[int, int]

_KEYS_A_PAGE = 256
_ATTRIBUTE = "_reprosum_capture"


def is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def may_hold(mask: Tensor) -> bool:
    """Return mask.any(), or True where that cannot be asked."""
    return is_captured(mask) or bool(mask.any())


def defer_unless(condition: Tensor, error: type[Exception], text: str) -> None:
    """Have a later call raise if this condition, on a GPU, turns out to be false."""
    from reprosum.cuda import backend as cuda

    report = view_of((~condition.bool()).long().expand(2).contiguous())
    cuda.defer_fault(report.gpu, report.address, (error, text))


def _write(buffer: Tensor, values: NDArray[Any]) -> None:
    target, values = view_of(buffer), np.ascontiguousarray(values)
    target.gpu.write(target.address, values.ctypes.data, values.nbytes)


class Capture:
    """A graph's buffers. A replay draws the keys that running its ops one by one would draw."""

    def __init__(self) -> None:
        self.ordinal = torch.cuda.current_device()
        self.constants: list[tuple[Tensor, NDArray[Any]]] = []
        self.pages: list[Tensor] = []
        self.draws: list[Callable[[], Key]] = []
        self.slots: dict[Key, int] = {}
        self.states: dict[torch.Generator, Tensor] = {}

    @staticmethod
    def _buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate outside the graph's own pool, where its earlier ops could overwrite it.

        That may take a cudaMalloc, which a capture forbids unless it is told.
        """
        from reprosum.cuda import backend as cuda

        with cuda.outside_capture(), torch.cuda.stream(torch.cuda.default_stream(device)):
            return torch.empty(shape, dtype=dtype, device=device)

    def constant(self, x: Tensor, device: torch.device) -> Tensor:
        """Return a buffer on the device, which gets x's values when the capture ends."""
        buffer = self._buffer(x.shape, x.dtype, device)
        if x.numel():
            self.constants.append((buffer, to_numpy(x).copy()))
        return buffer

    def key(
        self, draw: Callable[[], Key], generator: torch.Generator, device: torch.device
    ) -> Tensor | None:
        """Return where the two words of an op's key will be, or None if that cannot be known.

        Checkpointing sets the generator back to draw a key again, so equal keys share a slot.
        """
        slot, drawn = len(self.draws), None
        if generator.device.type == "cpu":
            self.states.setdefault(generator, generator.get_state())
            drawn = draw()
        if drawn in self.slots:
            slot = self.slots[drawn]
        elif compat.running_node() is not None:  # perhaps it repeats a draw of another graph's
            return None
        else:
            if drawn is not None:
                self.slots[drawn] = slot
            self.draws.append(draw)
            if slot % _KEYS_A_PAGE == 0:
                self.pages.append(self._buffer((_KEYS_A_PAGE, 2), torch.float64, device))
        return self.pages[slot // _KEYS_A_PAGE][slot % _KEYS_A_PAGE]

    def finish(self) -> None:
        """Write the constants, and set the generators back, since capturing ran nothing."""
        for generator, state in self.states.items():
            generator.set_state(state)
        for buffer, values in self.constants:
            _write(buffer, values)
        if self.constants:  # a replay may be on another stream
            torch.cuda.synchronize(self.ordinal)

    def refresh(self) -> None:
        """Before a replay, raise any fault that an earlier one left, and draw new keys."""
        from reprosum.cuda import backend as cuda

        cuda.raise_posted_fault(self.ordinal)
        with compat.without_modes():
            keys = np.array([draw() for draw in self.draws], np.float64)
            for number, page in enumerate(self.pages):
                _write(page, keys[number * _KEYS_A_PAGE :][:_KEYS_A_PAGE])


_open: weakref.WeakKeyDictionary[CUDAGraph, Capture] = weakref.WeakKeyDictionary()


def current() -> Capture | None:
    """Return the capture that began in the mode, if there is just one."""
    return next(iter(_open.values())) if len(_open) == 1 else None


def _with_finish(capture_end: patches.Function) -> patches.Function:
    @functools.wraps(capture_end)
    def end(graph: CUDAGraph) -> None:
        capture = vars(graph)[_ATTRIBUTE] = _open.pop(graph, None)
        capture_end(graph)
        if capture is not None:
            with compat.without_modes():
                capture.finish()

    return end


def _with_refresh(replay: patches.Function) -> patches.Function:
    @functools.wraps(replay)
    def refreshed(graph: CUDAGraph) -> None:
        if (capture := vars(graph).get(_ATTRIBUTE)) is not None:
            capture.refresh()
        replay(graph)

    return refreshed


def begin(
    original: Callable[..., None], graph: CUDAGraph, /, *arguments: Any, **options: Any
) -> None:
    """Stand in for CUDAGraph.capture_begin, and open a Capture for the graph."""
    patches.wrap(patches.Patch.GRAPH_END, _with_finish)
    patches.wrap(patches.Patch.GRAPH_REPLAY, _with_refresh)  # it may be replayed outside the mode
    original(graph, *arguments, **options)
    _open[graph] = Capture()
