"""The package's imports point one way at every level, and pass only through each part's door."""

import ast
import collections
import graphlib
import itertools
import re

import pytest

from tests.helpers import ROOT

# Each may import only those before it. Elsewhere any order will do, so long as there is one.
ORDERS = {
    "reprosum": "_traces _core _jobs cpu cuda _engine _libraries _api numba torch __init__ "
    "torch_scatter transformers _selftest _precompile _run _demo __main__",
    "reprosum.torch": "_host _sparse _ops _collectives _exact _gradients _mode _rules _samples "
    "_sharded _fingerprint _batch _trace _data _fan_out __init__",
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "reprosum").rglob("*.py")
}


def names_in(node):
    """A module may be named in an import anywhere, or in a string."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return re.findall(r"^(reprosum(?:\.\w+)+):\w+$", node.value)
    return []


def module_of(name):
    while name and name not in MODULES and f"{name}.__init__" not in MODULES:
        name = name.rpartition(".")[0]
    return name if name in MODULES or not name else f"{name}.__init__"


IMPORTS = {
    (module, found)
    for module, tree in MODULES.items()
    for node in ast.walk(tree)
    for found in map(module_of, names_in(node))
    if found and found != module
}


def imports_among_siblings():
    """Return, for each folder, which of its members import which."""
    graphs = collections.defaultdict(lambda: collections.defaultdict(set))
    for pair in IMPORTS:
        ours, theirs = (name.split(".") for name in pair)
        depth = next(at for at in itertools.count() if ours[at] != theirs[at])
        graphs[".".join(ours[:depth])][ours[depth]].add(theirs[depth])
    return graphs


@pytest.mark.parametrize("folder", sorted(imports_among_siblings()))
def test_imports_point_one_way(folder):
    graph = imports_among_siblings()[folder]
    graphlib.TopologicalSorter(graph).prepare()
    if order := ORDERS.get(folder, "").split():
        edges = [(ours, theirs) for ours in graph for theirs in graph[ours]]
        assert [edge for edge in edges if order.index(edge[0]) < order.index(edge[1])] == []


@pytest.mark.parametrize("back_end", ["reprosum.cpu.", "reprosum.cuda."])
def test_a_back_end_has_one_door(back_end):
    entering = [x for x in IMPORTS if x[1].startswith(back_end) and not x[0].startswith(back_end)]
    assert entering and sorted(x for x in entering if x[1] != f"{back_end}backend") == []
