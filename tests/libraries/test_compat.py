"""torch's private names: all exist, all are in one module, and the plain functions need none."""

import ast
import importlib
import inspect
import re

import pytest
import torch

from reprosum._libraries.torch import compat
from tests.helpers import ROOT, run_python


def test_each_exists():
    assert compat.missing == [] and len(compat.paths) > 50


def test_no_other_module_names_one():
    private = re.compile(r"(?<![\w.])torch(?!\.ops\.)(\.[a-z]\w*)*(\._(?!_)| import _)\w+")
    found = {
        path.name
        for path in (ROOT / "reprosum").rglob("*.py")
        if private.search(path.read_text().replace('_private("', "torch."))
    }
    assert found == {"compat.py"}


def _foreign_private_attributes():
    """Yield those that our source reads and never defines. An op's name is not one."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "reprosum").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [x for x in nodes if isinstance(x, ast.Attribute) and re.match("_[a-z]", x.attr)]
    ours = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    ours |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    ours |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    yield from (x.attr for x in attributes if x.attr not in ours)


def test_no_other_module_reads_an_attribute_that_is_not_listed():
    listed = set(re.findall(r"\w+", inspect.getsource(compat)))
    of_python = {"_replace", "_make", "_fields", "_asdict", "_getframe"}
    of_numba = {"_codegen", "_data_layout", "_finalize_dynamic_globals", "_function_pass_manager"}
    of_others = {"_engine", "_meta", "_add_dataloader", "_remove_dataloader", "_prepare_inputs"}
    of_others |= {"_tokenize_prompts", "_generate_single_turn", "_calculate_rewards"}  # TRL's
    of_others |= {"_generate_and_score_completions", "_get_per_token_logps_and_entropies"}
    found = set(_foreign_private_attributes())
    unlisted = found - listed - of_python - of_numba - of_others
    assert "_backward_hooks" in found
    assert [x for x in unlisted if not hasattr(torch.ops.aten, x)] == []


@pytest.mark.parametrize("module", compat.OF_INSTANCES)
def test_torchs_source_still_has_each_attribute_of_an_instance(module):
    words = set(re.findall(r"\w+", inspect.getsource(importlib.import_module(module))))
    assert set(compat.OF_INSTANCES[module]) <= words


def test_numbas_inner_modules_are_imported_in_one_place():
    inner = re.compile(r"(from|import) numba\.(core|misc|np)\b")
    found = [x.name for x in (ROOT / "reprosum").rglob("*.py") if inner.search(x.read_text())]
    assert found == ["numba_internals.py"]


@pytest.mark.slow
def test_without_any_of_them_only_the_mode_fails(tmp_path):
    code = f"""
import pkgutil, torch, torch.distributed as dist
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path + "_gone" * path.startswith("torch."))
import reprosum as rs, reprosum.torch as rt
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
x = torch.tensor([1e8, 1.0, -1e8], requires_grad=True)
grads, target = rt.GradAccumulator([x]), rs.index_add_(torch.zeros(1), 0, [0, 0, 0], x)
(rs.sum(x) + target).backward()
grads.add(), grads.finish()
print(target.item(), rt.all_reduce(x.grad).tolist(), rt.fingerprint(torch.ones(1))[:4])
try:
    rt.reproducible()
except RuntimeError as error:
    print(error)
dist.barrier(), dist.destroy_process_group()
"""
    results, message = run_python(code, GLOO_SOCKET_IFNAME="lo").splitlines()[-2:]
    assert re.fullmatch(r"1.0 \[2.0, 2.0, 2.0\] [0-9a-f]{4}", results)
    assert f"with torch {torch.__version__}, which lacks torch._C." in message
