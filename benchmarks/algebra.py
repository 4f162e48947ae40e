"""Factorisations and Fourier transforms in the mode, beside plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg

import reprosum.torch as rt
from benchmarks.harness import Case, Race


def _positive(side: int) -> Tensor:
    a = torch.randn(side, side)
    return a @ a.T / side + torch.eye(side)


def _spectrum(sound: Tensor) -> Tensor:
    return sound.stft(400, 160, window=torch.hann_window(400), return_complex=True)


def _race(function: Callable[..., Any], *makers: Callable[[], Tensor]) -> Race:
    torch.manual_seed(0)
    call = partial(function, *(make() for make in makers))

    def check(found: Any) -> None:
        """Vectors may differ from torch's in sign, and a little more where two values are close."""
        sizes = ([x.abs() for x in (y if isinstance(y, tuple) else [y])] for y in (found, call()))
        torch.testing.assert_close(*sizes, rtol=0.01, atol=0.01)

    return Race(rt.reproducible()(call), {"torch": call}, check)


_LARGE, _SMALL = partial(torch.randn, 512, 512), partial(torch.randn, 256, 256)
CASES = [
    Case(f"algebra {name}", target, partial(_race, *call))
    for name, target, *call in [
        ("QR, 512 x 512", 10, linalg.qr, _LARGE),
        ("Cholesky, 512 x 512", 10, linalg.cholesky, partial(_positive, 512)),
        ("solve, 512 x 512, one right side", 10, linalg.solve, _LARGE, partial(torch.randn, 512)),
        ("solve, 512 x 512, 512 right sides", 10, linalg.solve, partial(_positive, 512), _LARGE),
        ("eigh, 256 x 256", 30, linalg.eigh, _SMALL),
        ("svd, 256 x 256", 30, linalg.svd, _SMALL),
        (
            "10,000 inverses of 3 x 3",
            3,
            linalg.inv,
            lambda: torch.randn(10**4, 3, 3) + 6 * torch.eye(3),
        ),
        ("Whisper's stft, 30 s of sound", 4, _spectrum, partial(torch.randn, 480_000)),
    ]
]
