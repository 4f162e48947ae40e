"""Derives the constants of the elementary functions. Prints reprosum/_core/coefficients.py."""

import mpmath
from mpmath import mpf

PRECISION = 300


def parts(value: mpf, count: int) -> tuple[float, ...]:
    """Return floats that add up to the value, each the nearest to what the others leave."""
    found: list[float] = []
    for _ in range(count):
        found.append(float(value - sum(map(mpf, found))))
    return tuple(found)


def series(name: str, comment: str, function, start, stop, terms: int, paired: int) -> list[str]:
    """Fit a Chebyshev approximation, whose first few coefficients take two floats each."""
    coefficients, error = mpmath.chebyfit(function, [mpf(start), mpf(stop)], terms, error=True)
    rows = [parts(c, 2 if i < paired else 1) for i, c in enumerate(reversed(coefficients))]
    bound = int(mpmath.ceil(mpmath.log(error, 2)))
    lines = [f"# {comment}, on [{start}, {stop}], to 2**{bound}.", f"{name} = ("]
    return [*lines, *(f"    {row!r}," for row in rows), ")"]


def of_square(function):
    """Turn an even function of x into one of x**2. The fit may ask for it at zero."""
    return lambda z: function(mpmath.sqrt(z) or mpf(2) ** -100)


def scaled_erfc(t: mpf) -> mpf:
    x = (1 + 2 * t) / (1 - t)
    return mpmath.erfc(x) * mpmath.exp(x * x)


def scaled_tail(t: mpf) -> mpf:
    """Q is the upper tail of the normal distribution."""
    x = 4 * (1 + t) / (1 - t)
    return mpmath.ncdf(-x) * mpmath.exp(x * x / 2)


def log_gamma_near_two(t: mpf) -> mpf:
    return mpmath.loggamma(2 + t) / t if abs(t) > 2**-100 else mpmath.digamma(2)


def source() -> str:
    with mpmath.workprec(1400):
        bits = int(2 / mpmath.pi * 2 ** (24 * 50))
    with mpmath.workprec(PRECISION):
        constants = {
            "LN2": parts(mpmath.ln2, 2),
            "LOG2_E": parts(1 / mpmath.ln2, 2),
            "LOG10_E": parts(1 / mpmath.ln10, 2),
            "HALF_PI": parts(mpmath.pi / 2, 3),
            "LOG_PI": parts(mpmath.log(mpmath.pi), 2),
        }
        lines = ['"""Written by `make coefficients`. A series starts at its constant term."""', ""]
        lines += [f"{name} = {value!r}" for name, value in constants.items()]
        lines += ["# The fraction of 2 / pi, in base 2**24.", "TWO_OVER_PI = ("]
        lines += [f"    0x{bits >> 24 * at & 0xFFFFFF:06X}," for at in reversed(range(50))] + [")"]
        lines += ["# The Bernoulli numbers B(2), B(4) and so on.", "BERNOULLI = ("]
        lines += [f"    {float(mpmath.bernoulli(2 * k))!r}," for k in range(1, 13)] + [")"]
        for row in (
            ("EXPM1", "expm1(r) / r", lambda r: mpmath.hyp1f1(1, 2, r), -0.35, 0.35, 14, 3),
            (
                "LOG",
                "2 atanh(s) / s in s**2",
                of_square(lambda s: 2 * mpmath.atanh(s) / s),
                0,
                0.03,
                11,
                3,
            ),
            ("SIN", "sin(r) / r in r**2", of_square(mpmath.sinc), 0, 0.62, 9, 2),
            ("COS", "cos(r) in r**2", of_square(mpmath.cos), 0, 0.62, 9, 3),
            (
                "ATAN",
                "atan(t) / t in t**2",
                of_square(lambda t: mpmath.atan(t) / t),
                0,
                0.25,
                16,
                2,
            ),
            ("SHORT_EXPM1", "expm1(r) / r", lambda r: mpmath.hyp1f1(1, 2, r), -0.35, 0.35, 11, 0),
            ("ROUGH_EXP", "exp(r)", mpmath.exp, -0.35, 0.35, 10, 0),
            ("ROUGH_TAIL", "Q(x) exp(x**2 / 2) in (x - 4) / (x + 4)", scaled_tail, -1, 0.82, 18, 0),
            ("ERF", "erf(x) / x in x**2", of_square(lambda x: mpmath.erf(x) / x), 0, 1, 15, 4),
            ("ERFC", "erfc(x) exp(x**2) in (x - 1) / (x + 2)", scaled_erfc, 0, 0.9, 25, 3),
            ("LOG_GAMMA", "lgamma(2 + t) / t", log_gamma_near_two, -0.5, 0.5, 22, 4),
        ):
            lines += series(*row)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(source(), end="")
