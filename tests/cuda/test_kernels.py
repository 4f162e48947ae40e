"""What the CUDA kernels compile to, and how that is cached."""

import re

import pytest

from benchmarks import gpu_code
from reprosum.cuda.runtime import driver, jit
from tests.cuda_kernels import CHAINS, DECLARED, FORMULAS, KERNELS, ROW_FORMULAS
from tests.helpers import ROOT, run_python

_VERBOSE = {"ptxas_options": "-v", "verbose": True}
_IN_REGISTERS = "sums.estimates.", "scatter.table_adds.", "scatter.quick_adds."
FUSABLE = r"\b(mul|add|sub)\.f(32|64)\b"


def test_every_kernel_in_the_source_is_checked_under_a_name_of_its_own():
    declared = [x.read_text().count("\n@Kernel\n") for x in (ROOT / "reprosum/cuda").rglob("*.py")]
    assert len(DECLARED) == sum(declared) > 20
    assert len(KERNELS) == sum(map(len, [DECLARED, FORMULAS, CHAINS, ROW_FORMULAS])) + 2 * 4 * 2


@pytest.mark.parametrize("name", KERNELS)
def test_what_a_kernel_compiles_to(gpu, name):
    with driver.context_of(0):
        (ptx,) = {KERNELS[name].ptx(capability) for capability in ((8, 0), (9, 0))}
    for capability in (8, 0), (9, 0):
        cubin, log = jit.link(ptx, capability, **_VERBOSE)
        assert cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
        if name.startswith(_IN_REGISTERS):
            assert " 0 bytes stack frame" in log
    text = ptx.decode()
    assert not re.search(rf"\.ftz|\.approx|\.func|{FUSABLE}", text)
    assert not re.search(r"\b(atom|red)\.\S*(f32|f64|shared)", text)
    # Nothing waits for a result that it drops. Those that number rows need theirs.
    assert not re.search(r"\batom\.(?!\S*(cas|exch))", text) or "grouping" in name
    assert text.count(".param .") * 8 == KERNELS[name].parameter_bytes


def test_a_float32_scatter_takes_at_most_50_instructions_a_term():
    assert 10 < gpu_code.instructions_a_term(is_flat=True) <= 50


def test_a_gpu_that_the_linker_does_not_know_gets_the_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    ptx = b".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry f() { ret; }\n\0"
    assert jit.assemble("f", ptx, (9, 0)).startswith(b"\x7fELF")
    assert jit.assemble("f", ptx, (99, 0)) == ptx


def test_without_numba_cuda_the_error_names_the_extra():
    code = """
import sys, types, reprosum
sys.modules["numba_cuda"] = None
sys.modules["cupy"] = cupy = types.SimpleNamespace(ndarray=type("ndarray", (), {}))
try:
    reprosum.sum(cupy.ndarray())
except ImportError as error:
    print(error)
"""
    assert "reprosum[cu12] or reprosum[cu13]" in run_python(code)


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert jit.cached("name", b"key", lambda: b"first") == b"first"
    assert jit.cached("name", b"key", lambda: b"second") == b"first"
    assert jit.cached("name", b"new key", lambda: b"third") == b"third"
    path = tmp_path / "reprosum" / "name"
    path.write_bytes(path.read_bytes()[:-1])
    assert jit.cached("name", b"new key", lambda: b"fourth") == b"fourth"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path))
    assert jit.cached("name", b"new key", lambda: b"fifth") == b"fifth"
