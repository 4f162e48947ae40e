"""Each row of docs/moving.md gives what the old call does."""

import math
import re
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch

import reprosum as rs
from tests.helpers import ROOT

with warnings.catch_warnings(action="ignore"):
    import torch_geometric

SECTIONS = (ROOT / "docs" / "moving.md").read_text().split("\n## ")
ROWS = [
    (section.startswith("From torch"), *row)
    for section in SECTIONS
    for row in re.findall(r"^\| `(.*?)` \| `(.*?)` \|", section, re.MULTILINE)
]
MODULES = {module.__name__: module for module in (math, scipy, torch, torch_geometric)}


def outcome(call, on_tensors):
    """Return the result, and the operands, which the call may have changed."""
    rng = np.random.default_rng(0)
    shapes = {"x": (6, 4), "y": (6, 4), "w": 6, "a": (3, 4)}
    given = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    given["index"] = rng.integers(3, size=6)
    given = {name: torch.from_numpy(x) if on_tensors else x for name, x in given.items()}
    return eval(call, {"np": np, "rs": rs, **MODULES, **given}), given


@pytest.mark.parametrize(("on_tensors", "old", "new"), ROWS, ids=[row[2] for row in ROWS])
def test_a_row(on_tensors, old, new):
    torch.testing.assert_close(outcome(new, on_tensors), outcome(old, on_tensors))


def test_no_row_is_left_out():
    assert len(ROWS) == "".join(SECTIONS).count("\n| `") > 20
