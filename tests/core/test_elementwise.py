"""Our elementary functions against mpmath."""

import json
import math

import mpmath
import numpy as np
import pytest
import torch

import reprosum.torch as rt
from reprosum._core.elementwise import functions
from reprosum.cpu import backend as cpu
from tests import oracle
from tests.helpers import ROOT, assert_same_bits, hard
from tools import coefficients, sweep

REFERENCES = {
    name: getattr(mpmath, name)
    for name in (
        "exp",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "erf",
        "sin",
        "cos",
        "power",
        "atan2",
        "log10",
    )
}
SPECIALS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    1e300,
    -1e300,
    5e-324,
    math.inf,
    -math.inf,
    math.nan,
]


def evaluate(name, *operands):
    out = np.empty_like(operands[0])
    cpu.evaluate(getattr(functions, name), out, operands)
    return out


def float64_inputs(name, rng):
    x = np.concatenate(
        [
            *(rng.standard_normal(300) * scale for scale in (1e-15, 0.3, 3, 300)),
            np.ldexp(
                rng.uniform(-2, 2, 300),
                rng.integers(-1074, 1023 if name in ("log", "log1p", "sin", "cos") else 9, 300),
            ),
            1 + rng.standard_normal(200) * 1e-9,
            rng.integers(1, 2**32, 200) * (np.pi / 2)
            if name in ("sin", "cos")
            else rng.uniform(-746, 710, 200),
            [6381956970095103 * 2.0**797]
            * (name in ("sin", "cos")),  # the nearest to a multiple of pi / 2
        ]
    )
    if name == "power":
        x = abs(x[x != 0])
        return x, rng.uniform(-700, 700, len(x)) / np.log(x)
    if name == "atan2":
        return x, rng.permutation(x)
    return (
        abs(x) if name in ("log", "log10") else np.where(x > -1, x, -x) if name == "log1p" else x,
    )


@pytest.mark.parametrize("name", REFERENCES)
def test_float64_is_within_one_ulp(name):
    operands, worst = float64_inputs(name, np.random.default_rng(0)), 0
    with mpmath.workprec(150):
        for got, *given in zip(evaluate(name, *operands), *operands, strict=True):
            true = REFERENCES[name](*map(mpmath.mpf, given))
            if math.isinf(float(true)):
                assert got == float(true)
            else:
                worst = max(worst, abs(got - true) / math.ulp(float(true)))
    assert 0.4 < worst < 0.8


@pytest.mark.parametrize("name", sweep.NAMES)
def test_the_hardest_float32_inputs(name):
    x = np.array(
        [float.fromhex(each) for each in json.loads(sweep.HARD_CASES.read_text())[name]], "f4"
    )
    wanted, distances = zip(
        *(sweep.correctly_rounded(name, float(each)) for each in x), strict=True
    )
    assert max(distances) < 2.0**-46
    assert_same_bits(evaluate(name, x), np.array(wanted, "f4"))


@pytest.mark.parametrize("dtype", oracle.FLOATS[:2], ids=str)
@pytest.mark.parametrize("name", sweep.NAMES)
def test_every_16_bit_input(name, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        x = x[np.isfinite(x)]
        reference = getattr(torch, name)(torch.from_numpy(x.astype("f8"))).tolist()
    distinct = {value: oracle.rounded(value, dtype) for value in set(reference) if value == value}
    got = evaluate(name, x).astype("f8")
    np.testing.assert_array_equal(got, [distinct.get(value, math.nan) for value in reference])


@pytest.mark.parametrize(
    "name",
    [
        *REFERENCES,
        "exp2",
        "log2",
        "erfc",
        "erfinv",
        "sinh",
        "cosh",
        "asin",
        "atanh",
        "sqrt",
        "rsqrt",
    ],
)
def test_special_values_are_torchs(name):
    x = torch.tensor(SPECIALS, dtype=torch.float64)
    function = getattr(torch, "pow" if name == "power" else name)
    operands = (x[:, None], x) if name in ("power", "atan2") else (x,)
    wanted = function(*operands)
    with rt.reproducible():
        got = function(*operands)
    torch.testing.assert_close(got, wanted, rtol=1e-14, atol=5e-324, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), wanted.signbit() | got.isnan())


def test_the_place_in_a_vector_does_not_matter():
    x = torch.from_numpy(hard(np.random.default_rng(0), "normal", 999, "f4"))

    def agrees(function):
        return torch.equal(function(x), torch.stack([function(each) for each in x]))

    functions = torch.sigmoid, torch.nn.functional.silu, torch.nn.functional.softplus
    assert not all(map(agrees, functions))
    with rt.reproducible():
        assert all(map(agrees, functions))


def test_the_coefficients_are_the_scripts():
    assert (
        ROOT / "reprosum" / "_core/elementwise/coefficients.py"
    ).read_text() == coefficients.source()
