"""The package as a whole: its layers, its demo, and the examples in its documents."""

import doctest
import inspect
import re

import nbclient
import nbformat
import numpy as np
import pytest
import torch

import reprosum
import reprosum.numba as rn
import reprosum.torch as rt
from tests.helpers import ROOT, run_python


def test_numpy_input_loads_neither_torch_nor_more_kernels_than_it_needs():
    code = """
import gc, sys, reprosum
from reprosum.cpu.runtime.jit import Kernel
reprosum.sum([1.0])
print([name for name in ("torch", "numba.cuda", "ml_dtypes") if name in sys.modules])
print(sorted(k.function.__name__ for k in gc.get_objects() if isinstance(k, Kernel) and k))
"""
    assert run_python(code).splitlines() == [
        "[]",
        "['estimate_sums', 'finish_tile', 'reduce', 'sum_runs']",
    ]


def test_the_first_use_of_torch_can_be_inside_compile():
    code = """
import torch, reprosum
print(torch.compile(lambda x: reprosum.sum(x), fullgraph=True, backend="eager")(torch.ones(3)))
"""
    assert run_python(code) == "tensor(3.)"


@pytest.mark.parametrize(
    ("setup", "peer"), [("", "torch.scatter_add"), ("sys.modules['torch'] = None", "np.add.at")]
)
def test_demo(setup, peer):
    code = f"""
import runpy, sys
{setup}
sys.argv[1:] = ["demo"]
runpy.run_module("reprosum", run_name="__main__")
"""
    rows = dict(re.findall(r"^(\S+) +(\d+ +[\d.]+ +[\d.]+) +[\d.]+ ms$", run_python(code), re.M))
    distinct, _, worst = map(float, rows["reprosum.scatter_add"].split())
    assert distinct == 1 and worst <= 0.5
    distinct, _, worst = map(float, rows[peer].split())
    assert distinct > 1 and worst > 0.5


def run_examples(text, name, names):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    examples = doctest.DocTestParser().get_doctest(text.replace("```", ""), names, name, None, 0)
    return runner.run(examples)


def test_examples():
    texts = {name: getattr(reprosum, name).__doc__ for name in reprosum.__all__}
    texts |= {name: getattr(rt, name).__doc__ for name in rt.__all__}
    texts |= {name: getattr(rn, name).__doc__ for name in rn.__all__}
    names = {"rn": rn, "reprosum": reprosum, "np": np, "rt": rt, "torch": torch}
    results = [run_examples(text, name, dict(names)) for name, text in texts.items()]
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        results.append(run_examples(page.read_text(), page.name, {}))
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_notebook(path, monkeypatch):
    notebook = nbformat.read(path, 4)

    def plots():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    committed = plots()
    monkeypatch.setenv("NOTEBOOKS_SMALL", "1")
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert plots() == committed > 0


def test_public_names_and_signatures():
    """A line may be added, or gain an optional argument. None may otherwise change."""

    def described(name, thing):
        parameters = inspect.signature(thing).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        yield f"{name}{plain}"
        for member in dir(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and callable(getattr(thing, member)):
                yield from described(f"{name}.{member}", getattr(thing, member))

    found = [
        line
        for module in (reprosum, rt, rn)
        for name in module.__all__
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    ]
    assert found == (ROOT / "tests" / "stored" / "signatures.txt").read_text().splitlines()
