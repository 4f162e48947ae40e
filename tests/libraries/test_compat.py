"""torch's private names: all exist, all are in one module, and the plain functions need none."""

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
