"""One step of Adam in one pass, with each rounding that the mode's separate ops would make."""

from typing import Annotated, Any, NamedTuple

from reprosum._core.elementwise import arithmetic
from reprosum._core.formats import to_odd
from reprosum._core.machine import portable
from reprosum._jobs.dtypes import DType, encoding_of
from reprosum.cpu.runtime import teams
from reprosum.cpu.runtime.elements import item_size, read, write_rounded
from reprosum.cpu.runtime.jit import kernel
from reprosum.cpu.runtime.primitives import to_single

Values = Annotated[Any, "result"]

_add_multiple, _lerp = arithmetic.add_multiple.function, arithmetic.lerp.function
_add_product, _add_quotient = arithmetic.add_product.function, arithmetic.add_quotient.function
_sqrt = arithmetic.sqrt.function


class Settings(NamedTuple):
    shrink: float  # AdamW's factor for the weights, or 1
    penalty: float  # Adam's weight decay, or 0
    mean_weight: float  # 1 - beta1
    beta2: float
    root_correction: float
    eps: float
    rate: float  # negative


@portable
def _held(x: float, like: Values) -> float:
    """Round as a tensor would. A float32 sum, product or quotient is unharmed by float64 first."""
    return to_single(x) if item_size(like) == 4 else x


@kernel("result")
def _update(
    weights: Values,
    grads: Values,
    means: Values,
    squares: Values,
    how: Settings,
    start: int,
    stop: int,
) -> int:
    shrink, beta2 = _held(how.shrink, weights), _held(how.beta2, weights)
    correction, eps = _held(how.root_correction, weights), _held(how.eps, weights)
    for i in range(start, stop):
        at = i * item_size(weights)
        weight, grad = _held(read(weights, at) * shrink, weights), read(grads, at)
        if how.penalty != 0:
            pair = _add_multiple(grad, weight, how.penalty)
            grad = to_single(to_odd(pair)) if item_size(weights) == 4 else pair[0]
        mean = _held(_lerp(read(means, at), grad, how.mean_weight), weights)
        square = _held(read(squares, at) * beta2, weights)
        square = _held(_add_product(square, grad, grad, 1 - how.beta2), weights)
        root = _held(_held(_sqrt(square), weights) / correction, weights)
        write_rounded(
            weights, at, _add_quotient(weight, mean, _held(root + eps, weights), how.rate)
        )
        write_rounded(means, at, mean)
        write_rounded(squares, at, square)
    return 0


def update(addresses: list[int], count: int, dtype: DType, settings: Settings) -> None:
    """The addresses are of weights, gradients, means and squares: float32 or float64, and apart."""
    teams.run_over(_update[encoding_of(dtype)], (*addresses, settings), count, count)
