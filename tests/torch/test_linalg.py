"""Factorisations and Fourier transforms: residuals, accuracy, batches and awkward input."""

import math

import mpmath
import pytest
import torch
from torch import linalg

import reprosum.torch as rt

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide(x):
    """NumPy's long double, in which a float64 residual is not lost in its own rounding."""
    return x.numpy().astype("g")


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-2], dtype=a.dtype) * a.shape[-2]


def unit(x):
    return wide(x).T @ wide(x) - wide(torch.eye(x.shape[1]))


def qr_residuals(a):
    q, r = linalg.qr(a)
    return wide(q) @ wide(r) - wide(a), unit(q)


def svd_residuals(a):
    u, s, v = linalg.svd(a, full_matrices=False)
    assert (s.diff() <= 0).all() and (s >= 0).all()
    return wide(u) * wide(s) @ wide(v) - wide(a), unit(u), unit(v.T)


def eigh_residuals(a):
    values, vectors = linalg.eigh(a)
    assert (values.diff() >= 0).all()
    return wide(vectors) * wide(values) @ wide(vectors).T - wide(a), unit(vectors)


def lu_residuals(a):
    p, lower, upper = map(wide, linalg.lu(a))
    return [p @ lower @ upper - wide(a)]


def cholesky_residuals(a):
    lower = wide(linalg.cholesky(a))
    return [lower @ lower.T - wide(a)]


def symmetric(a):
    return a.tril() + a.tril(-1).T


def matrices(size):
    plain = torch.randn(size, size, dtype=torch.float64)
    graded = plain * torch.logspace(0, -12, size, dtype=torch.float64)
    cycle = torch.eye(size).roll(1, 0).double()
    return [
        plain,
        graded,
        plain[:, :2] @ plain[:2],
        torch.ones_like(plain),
        cycle + cycle.T,
        plain * 1e-25,
    ]


@DTYPES
@pytest.mark.parametrize("size", [3, 20, 70, 131])
@pytest.mark.parametrize(
    ("residuals", "prepare"),
    [
        (qr_residuals, lambda a: a[:, : len(a) - 1]),
        (svd_residuals, lambda a: a[1:]),
        (svd_residuals, lambda a: a),
        (eigh_residuals, symmetric),
        (lu_residuals, lambda a: a),
        (cholesky_residuals, lambda a: symmetric(positive(a))),
    ],
    ids=["qr", "wide svd", "svd", "eigh", "lu", "cholesky"],
)
def test_residuals_are_no_worse_than_torchs(residuals, prepare, size, dtype):
    for a in (prepare(x.to(dtype)) for x in matrices(size)):
        with rt.reproducible():
            ours = residuals(a)
        scales = (
            float(a.double().norm(dim=0).max() if dtype == torch.float64 else a.abs().max()),
            1,
            1,
        )
        for own, torchs, scale in zip(ours, residuals(a), scales, strict=False):
            # In float64 both have errors of one kind, which vary from matrix to matrix.
            share = 1 if dtype == torch.float32 else 2
            assert abs(own).max() <= share * (
                abs(torchs).max() + 2 * scale * torch.finfo(dtype).eps
            )


def _by_mpmath(function):
    return lambda a: mpmath.matrix(function(mpmath.matrix(a.tolist())))


SOLVED = {
    "inv": (linalg.inv, _by_mpmath(mpmath.inverse)),
    "solve": (
        lambda a: linalg.solve(a, a.flip(0)[:, :1] + 1),
        lambda a: mpmath.lu_solve(a.tolist(), (a.flip(0)[:, 0] + 1).tolist()),
    ),
    "det": (linalg.det, _by_mpmath(lambda a: [mpmath.det(a)])),
    "slogdet": (lambda a: a.slogdet()[1], _by_mpmath(lambda a: [mpmath.log(abs(mpmath.det(a)))])),
    "matrix_exp": (linalg.matrix_exp, _by_mpmath(mpmath.expm)),
    "svdvals": (linalg.svdvals, _by_mpmath(lambda a: mpmath.svd_r(a, compute_uv=False))),
    "eigvalsh": (linalg.eigvalsh, lambda a: mpmath.eigsy(mpmath.matrix(symmetric(a).tolist()))[0]),
}


@DTYPES
@pytest.mark.parametrize("name", SOLVED)
def test_at_most_torchs_error_plus_one_ulp_of_the_largest(name, dtype):
    (function, reference), errors = SOLVED[name], [0, 0]
    for _ in range(12):
        a = (torch.randn(6, 6) / 2 + torch.eye(6) * 3).to(dtype)
        with rt.reproducible():
            ours = function(a)
        with mpmath.workprec(120):
            true = list(reference(a))
            ulp = 2 ** math.floor(math.log2(max(map(abs, true)))) * torch.finfo(dtype).eps
            for side, found in enumerate([ours, function(a)]):
                pairs = zip(found.flatten().tolist(), true, strict=True)
                errors[side] = max(errors[side], *(abs(x - y) / ulp for x, y in pairs))
    assert errors[0] <= (errors[1] + 1 if dtype == torch.float64 else 0.501), errors


CALLS = {
    **{
        name: getattr(linalg, name)
        for name in ["qr", "svd", "eigh", "inv", "det", "slogdet", "matrix_exp", "pinv", "lu"]
    },
    "cholesky": linalg.cholesky,
    "solve": lambda a: linalg.solve(a, a.mT),
    "triangular": lambda a: linalg.solve_triangular(a, a.mT, upper=True),
}


@pytest.mark.parametrize("size", [5, 67])
@pytest.mark.parametrize("name", CALLS)
def test_a_matrix_has_the_same_bits_in_any_batch_and_layout(name, size):
    batch = (
        positive(torch.randn(3, size, size).double())
        * torch.tensor([1e-3, 0.1, 1e-9])[:, None, None]
    )
    with rt.reproducible():
        whole = CALLS[name](batch)
        for i, a in enumerate(batch):
            wanted = [x[i] for x in whole] if isinstance(whole, tuple) else whole[i]
            assert rt.fingerprint(CALLS[name](a.T.contiguous().T)) == rt.fingerprint(wanted)


def outcome(function, a):
    try:
        out = function(a)
    except RuntimeError as error:
        return type(error)
    return [(x.shape, bool(x.isfinite().all())) for x in (out if isinstance(out, tuple) else [out])]


AWKWARD = {
    "empty": torch.zeros(0, 0),
    "no matrices": torch.zeros(0, 3, 3),
    "zeros": torch.zeros(3, 3),
    "singular": torch.tensor([[1.0, 2], [2, 4]]),
    "equal rows": torch.tensor([[3.0, 1, 7], [1, 5, 2], [3, 1, 7]]),
    "indefinite": torch.tensor([[1.0, 2], [2, 1]]),
    "NaN": torch.tensor([[math.nan, 1], [1, 2]]),
    "not square": torch.ones(2, 3).triu(),
    "integers": torch.eye(2, dtype=torch.int64),
    "a vector": torch.ones(3),
}


@pytest.mark.parametrize("name", CALLS)
def test_awkward_input_gets_torchs_kind_of_result_or_its_error(name):
    for label, a in AWKWARD.items():
        with rt.reproducible():
            ours = outcome(CALLS[name], a)
        if (name, label) in (("eigh", "NaN"), ("slogdet", "equal rows")):
            assert not all(is_finite for _, is_finite in ours)  # torch's result here is by chance
        else:
            assert ours == outcome(CALLS[name], a), label


def test_the_signs_of_vectors():
    a = torch.randn(7, 5)
    with rt.reproducible():
        for rows in linalg.svd(a).Vh, linalg.eigh(a.T @ a).eigenvectors.T:
            assert (rows.gather(1, rows.abs().argmax(1, True)) > 0).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (found := linalg.svd(a, False)).U * found.S.sqrt()[:, None] @ found.Vh,
        lambda a: (found := linalg.eigh(a.mT @ a))[1] * found[0].log()[:, None] @ found[1].mT,
        lambda a: torch.svd_lowrank(a, 4)[1],
    ],
)
def test_gradients_through_vectors_agree_with_torch(function):
    a, found = torch.randn(2, 6, 4, dtype=torch.float64, requires_grad=True), []
    for block in rt.reproducible, torch.enable_grad:
        with block():
            found.append((out := function(a), torch.autograd.grad(out.sin().sum(), a)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 67, 122, 400, 1009])
def test_transforms_of_any_length_are_accurate_and_the_same_in_any_batch(length):
    x = torch.randn(11, length, dtype=torch.complex128)
    with mpmath.workprec(100):
        turns = [mpmath.expjpi(mpmath.mpf(-2 * k) / length) for k in range(length)]
        points, row = range(0, length, length // 24 + 1), x[0].tolist()
        true = [mpmath.fdot(row, [turns[j * k % length] for j in range(length)]) for k in points]
        with rt.reproducible():
            ours = torch.fft.fft(x)
            assert torch.equal(ours, torch.stack([torch.fft.fft(each) for each in x]))
            narrow = torch.fft.rfft(x.real.float())
            assert torch.equal(narrow, torch.fft.rfft(x.real.float().double()).to(narrow.dtype))
        errors = [
            max(abs(found[0, k].item() - y) for k, y in zip(points, true, strict=True))
            for found in (ours, torch.fft.fft(x))
        ]
    assert errors[0] <= errors[1] + 2 * math.ulp(ours.abs().max())
