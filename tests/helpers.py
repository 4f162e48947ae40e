"""Hard data, awkward layouts, and the comparison of bits."""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.oracle import BFLOAT16, part_dtype

ROOT = Path(__file__).parent.parent


def array(x):
    if not type(x).__module__.startswith("torch"):
        return np.asarray(x)
    import torch

    x = x.detach().resolve_conj().resolve_neg()
    return x.view(torch.int16).numpy().view(BFLOAT16) if x.dtype == torch.bfloat16 else x.numpy()


def tensor(x):
    import torch

    if x.dtype == BFLOAT16:
        return torch.from_numpy(x.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(x.copy())


def assert_same_bits(got, wanted):
    got, wanted = array(got), array(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.tobytes() != wanted.tobytes():
        pairs = zip(got.reshape(-1), wanted.reshape(-1), strict=True)
        at = next(i for i, (a, b) in enumerate(pairs) if a.tobytes() != b.tobytes())
        raise AssertionError(f"element {at} is {got.flat[at]!r}, not {wanted.flat[at]!r}")


def _signs(rng, n):
    return rng.choice([-1.0, 1.0], n)


def _between(rng, n, lowest, highest):
    return np.ldexp(_signs(rng, n) * rng.uniform(1, 2, n), rng.integers(lowest, highest + 1, n))


def _cancelling(rng, n, info):
    half = _between(rng, n // 2, -min(60, info.maxexp), min(60, info.maxexp - 2))
    x = np.concatenate([half, -half, np.zeros(n % 2)])
    x[rng.integers(0, n, 2)] = _between(rng, 2, info.minexp, 0)
    return rng.permutation(x)


def _ties(rng, n, info):
    """Ones, halves of their last place, and a few far smaller terms that break the tie."""
    steps = np.array([0, 1, 2, 30, 55, 120]) + info.nmant
    exponents = rng.choice([0, *-steps], n, p=[0.3, 0.2, 0.3, 0.1, 0.04, 0.03, 0.03])
    return np.ldexp(_signs(rng, n), exponents + rng.integers(0, 8))


def _bin_edges(rng, n, info):
    """Numbers beside the units and half units of the K-fold bins."""
    edges = [e for i in range(53) for e in (984 - 40 * i, 985 - 40 * i, 1023 - 40 * i)]
    edges = sorted(e for e in edges if info.minexp - info.nmant <= e < info.maxexp - 1) or [0]
    start = rng.integers(len(edges))
    wobble = 1 + rng.integers(-1, 2, n) * 2.0**-info.nmant + rng.integers(0, 2, n) / 2
    return np.ldexp(_signs(rng, n) * wobble, rng.choice(edges[start : start + 8], n))


def _specials(rng, n, info):
    x = rng.standard_normal(n)
    x[rng.integers(0, n, 3)] = rng.choice([np.inf, -np.inf, np.nan, -np.nan, float(info.max)], 3)
    return x


KINDS = {
    "normal": lambda rng, n, info: rng.standard_normal(n),
    "lognormal": lambda rng, n, info: rng.standard_normal(n) * np.exp(8 * rng.standard_normal(n)),
    "whole range": lambda rng, n, info: _between(rng, n, info.minexp - info.nmant, info.maxexp - 1),
    "subnormal": lambda rng, n, info: _between(rng, n, info.minexp - info.nmant, info.minexp),
    "near overflow": lambda rng, n, info: _between(rng, n, info.maxexp - 3, info.maxexp - 1),
    "zeros": lambda rng, n, info: rng.choice([0.0, -0.0, -0.0, 1.0, -1.0], n),
    "cancelling": _cancelling,
    "ties": _ties,
    "bin edges": _bin_edges,
    "specials": _specials,
}


def hard(rng, kind, shape, dtype):
    dtype, count = np.dtype(dtype), int(np.prod(shape))
    if count == 0:
        return np.empty(shape, dtype)
    part = part_dtype(dtype)
    with np.errstate(all="ignore"):
        values = KINDS[kind](rng, count * dtype.itemsize // part.itemsize, ml_dtypes.finfo(part))
        return values.astype(part).view(dtype).reshape(shape)


def _sliced(x):
    padded = np.ones([2 * n + 1 for n in x.shape], x.dtype)
    view = padded[(..., *[slice(1, None, 2)] * x.ndim)]
    view[...] = x
    return view


def _unaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def _reversed(x):
    backwards = (..., *[slice(None, None, -1)] * x.ndim)
    return x[backwards].copy()[backwards]


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "contiguous": np.copy,
    "fortran": lambda x: x.copy("F"),
    "rolled": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0) if x.ndim else x.copy(),
    "sliced": _sliced,
    "reversed": _reversed,
    "unaligned": _unaligned,
    "read-only": _read_only,
}

rngs = st.integers(0, 2**32).map(np.random.default_rng)
kinds = st.sampled_from(list(KINDS))
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)
thread_counts = st.sampled_from([1, 2, 3, 7])


def shapes(rng, most=3000):
    """Return a shape whose sides fall on either side of the vector, batch and tile sizes."""
    while True:
        sides = [0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 17, 23, 33, 50, 70, 300, 1030, 2100]
        shape = tuple(int(side) for side in rng.choice(sides, rng.integers(1, 5)))
        if np.prod(np.maximum(shape, 1)) <= most:
            return shape


def fenced(x, at_end):
    """Return a copy of x that begins or ends at a page that cannot be read."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for page in 0, mmap.PAGESIZE + size:
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(x.shape, x.dtype, memory, mmap.PAGESIZE + (size - x.nbytes) * at_end)
    copy[...] = x
    return copy


def run_python(code, **settings):
    """Run code in a new interpreter, and return what it prints."""
    return run_script("-c", code, **settings)


def run_script(*arguments, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
