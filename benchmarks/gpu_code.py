"""Counts the machine instructions of a scatter's kernel, without a GPU."""

import importlib.metadata
import re
import subprocess
import tempfile

import networkx

from reprosum.cuda.runtime import driver, elements, jit
from reprosum.cuda.scatter import quick_adds
from tests.gpu_emulator import emulated_gpu

_HOPPER = 9, 0
_LINE = re.compile(r"(?:^(\.L\w+):\s+)?/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][^;]*);", re.M)


def disassembled(kernel: jit.Kernel) -> str:
    assemble = jit.assemble  # the emulator has another
    with emulated_gpu(), driver.context_of(0):
        cubin = assemble(kernel.name, kernel.ptx(_HOPPER), _HOPPER)
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    (program,) = [file.locate() for file in files if file.name == "nvdisasm"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([program, "-c", file.name], text=True)


def longest_straight_path(code: str) -> list[str]:
    """Return the longest way from the entry to an exit that enters no loop."""
    (code,) = [section for section in code.split(".section") if "EXIT" in section]
    lines, flow = _LINE.findall(code), networkx.DiGraph()
    labelled = {label: at for at, (label, _, _) in enumerate(lines) if label}
    for at, (_, guard, text) in enumerate(lines):
        leaves = text.startswith(("BRA", "EXIT", "RET"))
        if text.startswith("BRA"):
            flow.add_edge(at, labelled[re.findall(r"\.L\w+", text)[0]])
        if text.startswith("EXIT"):
            flow.add_edge(at, "exit")
        if guard or not leaves or "," in text:  # a branch may have a second predicate
            flow.add_edge(at, at + 1)
    loops = [part for part in networkx.strongly_connected_components(flow) if len(part) > 1]
    flow.remove_nodes_from(set().union(*loops))
    ways = ({0} | networkx.descendants(flow, 0)) & networkx.ancestors(flow, "exit")
    return [lines[at][2] for at in networkx.dag_longest_path(flow.subgraph(ways))]


def instructions_a_term(is_flat: bool, counts: bool = False) -> float:
    """Count for float32 terms that fit the bins, by int64 entries. The preamble is included.

    Each term is taken to need both of its digits. A mean then counts the terms, by one more atomic.
    """
    kernel = quick_adds.kernel_of(is_flat, elements.FLOAT32, elements.SIGNED + 3)
    path = longest_straight_path(disassembled(kernel))
    adds = [at for at, text in enumerate(path) if text.startswith("RED")]
    assert len(adds) == 3 * quick_adds.RUN, "the path misses an atomic"
    last = adds[(3 if counts else 2) * quick_adds.RUN - 1]
    return (next(at for at in range(last, len(path)) if "EXIT" in path[at]) + 1) / quick_adds.RUN


def atomics_and_loops(kernel: jit.Kernel) -> tuple[int, int]:
    """Count a kernel's atomic instructions, and the backward branches before its last exit."""
    lines = _LINE.findall(disassembled(kernel))
    lines = lines[: max(at for at, (*_, text) in enumerate(lines) if text.startswith("EXIT"))]
    labelled = {label: at for at, (label, _, _) in enumerate(lines) if label}
    jumps = [(at, re.findall(r"\.L\w+", x[2])) for at, x in enumerate(lines) if "BRA" in x[2]]
    loops = sum(labelled.get(targets[0], len(lines)) <= at for at, targets in jumps)
    return sum(text.startswith(("ATOM", "RED.", "REDG")) for *_, text in lines), loops
