"""Where an op stands in the user's program: its module, its source line and its tensors' names."""

import functools
import os
import sys
import weakref
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from reprosum._libraries.torch import compat

Place = tuple[str, str]  # a module and a source line

_CALL_OF_A_MODULE = compat.call_of_a_module.__code__
_START_OF_BACKWARD = compat.start_of_backward.__code__
_LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"
# A backward op has no place if this many nodes were made after its own.
_NODES_REMEMBERED = 1 << 18

# Of living modules, parameters and buffers, by id.
_names: dict[int, str] = {}


def _give_name(thing: object, name: str) -> None:
    if id(thing) not in _names:
        weakref.finalize(thing, _names.pop, id(thing), None)
    _names[id(thing)] = name


def _learn_names(frame: FrameType | None, module: torch.nn.Module) -> str:
    """Name everything by its path from the outermost module that is being called."""
    root = module
    while frame is not None:
        root = frame.f_locals["self"] if frame.f_code is _CALL_OF_A_MODULE else root
        frame = frame.f_back
    for top in module, root:  # a module made on the fly is not among the root's
        for path, each in top.named_modules(prefix=type(top).__name__):
            _give_name(each, path if each is top else f"{path} ({type(each).__name__})")
            for name, x in (*each._parameters.items(), *each._buffers.items()):
                if x is not None:
                    _give_name(x, f"{path}.{name}")
    return _names[id(module)]


def name_of(x: Tensor) -> str | None:
    """Return the path of the parameter or buffer that a tensor is, or is a view of."""
    base = x._base
    return _names.get(id(x if base is None else base))


@functools.lru_cache(1 << 14)
def _place(module: str, file: str, line: int) -> Place:
    """Return a place, as one object that all the ops there share."""
    return module, f"{file}:{line}" if file else ""


def _on_the_stack() -> Place:
    """Return the innermost module, and the innermost line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(3)
    module, file, line = "", "", 0
    while frame is not None and not (module and file):
        code = frame.f_code
        if code is _START_OF_BACKWARD:
            break
        if code is _CALL_OF_A_MODULE and not module:
            called = frame.f_locals["self"]
            module = _names.get(id(called)) or _learn_names(frame, called)
        elif not file and not code.co_filename.startswith(_LIBRARIES):
            file, line = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return _place(module, file, line)


class Places:
    """Finds the places of one thread's ops. A node's number ties it to its forward op."""

    def __init__(self) -> None:
        self.of_nodes: list[Place] = []
        self.first = self.next = compat.next_node_number()

    def now(self) -> tuple[str, str, str]:
        """Return the node that is running, if any, and the place of the op in hand."""
        node, place = compat.running_node(), _on_the_stack()
        if node is None or place[0]:  # a checkpoint calls modules again in the backward pass
            self._note(place)
        elif hasattr(node, "variable"):
            place = name_of(node.variable) or "", place[1]
        elif max(self.first, self.next - _NODES_REMEMBERED) <= node._sequence_nr() < self.next:
            place = self.of_nodes[node._sequence_nr() % _NODES_REMEMBERED]
        return "" if node is None else node.name(), *place

    def _note(self, place: Place) -> None:
        """Give a place to each new node. Those of views, which are untraced, get the next op's."""
        stop = compat.next_node_number()
        if stop > self.next:
            self.of_nodes = self.of_nodes or [("", "")] * _NODES_REMEMBERED
            for number in range(max(self.next, stop - _NODES_REMEMBERED), stop):
                self.of_nodes[number % _NODES_REMEMBERED] = place
            self.next = stop
