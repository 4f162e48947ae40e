"""The oracle against references that are not ours."""

import math

import numpy as np
import pytest
from hypothesis import given

from tests import oracle
from tests.cases import REPROBLAS, from_hex
from tests.helpers import assert_same_bits, hard, kinds, rngs


@given(rngs, kinds)
def test_sum_agrees_with_fsum(rng, kind):
    x = np.nan_to_num(hard(rng, kind, 50, "f8")) / 64
    assert oracle.reduce(x) == math.fsum(x)


@given(rngs, kinds)
def test_rounding_agrees_with_numpy_casts(rng, kind):
    for dtype in "f2", "f4":
        for x in hard(rng, kind, 20, dtype).astype("f8") * rng.choice([1, 1.5, 0.3]):
            if x != 0 and not np.isnan(x):
                with np.errstate(over="ignore"):
                    assert oracle.rounded(float(x), dtype) == x.astype(dtype)


@pytest.mark.parametrize("fold", [2, 3, 4])
def test_fold_agrees_with_reproblas(fold):
    for case in REPROBLAS:
        wanted = np.float64(float.fromhex(case["sum"][str(fold)]))
        assert_same_bits(oracle.reduce(from_hex(case["x"]), fold=fold), wanted)
