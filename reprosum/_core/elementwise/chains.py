"""A chain is a run of elementwise ops as one function, which makes each rounding that they would.

Each back end builds one kernel from it. Its arrays are all float32 or all float64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from reprosum._core.elementwise import activations, arithmetic
from reprosum._core.elementwise.elementary import tanh
from reprosum._core.elementwise.pairs import Pair
from reprosum._core.formats import to_odd
from reprosum._core.machine import portable, to_single

MAX_ARRAYS = 13

Elements = tuple[float, float, float, float, float, float, float, float]
Results = tuple[float, ...]

_add_multiple, _lerp = arithmetic.add_multiple.function, arithmetic.lerp.function
_add_product, _add_quotient = arithmetic.add_product.function, arithmetic.add_quotient.function
_sqrt, _sigmoid = arithmetic.sqrt.function, activations.sigmoid.function
_sigmoid_slope, _tanh_slope = activations.sigmoid_slope.function, activations.tanh_slope.function


class Numbers(NamedTuple):
    """What all the elements of a call share."""

    first: float = 0.0
    second: float = 0.0
    third: float = 0.0
    fourth: float = 0.0
    fifth: float = 0.0
    sixth: float = 0.0
    seventh: float = 0.0


ChainFunction = Callable[[Elements, Numbers, bool], Results]


def _writer(write: Callable[..., None], targets: tuple[int, ...]) -> Callable[..., None]:
    """Return what writes the results to their targets, unrolled so that the caller vectorises."""
    target = targets[0]
    rest: Callable[..., None]
    rest = _writer(write, targets[1:]) if targets[1:] else portable(lambda arrays, at, found: None)

    def write_each(arrays: Any, at: Any, found: Results) -> None:
        write(arrays[target], at, found[0])
        rest(arrays, at, found[1:])

    return portable(write_each)


class Chain(NamedTuple):
    """A scalar function, and where its results go.

    The function gets an element of each of the first arrays, and whether they are float32.
    """

    function: ChainFunction
    targets: tuple[int, ...]  # the array that each result goes to

    def through(
        self, read: Callable[..., float], write: Callable[..., None]
    ) -> Callable[..., None]:
        """Return what does one element by a back end's read(array, at) and write(array, at, x)."""
        function, write_each = self.function, _writer(write, self.targets)

        def follow(x: Any, at: Any, numbers: Numbers, is_single: bool) -> None:
            # The compiler drops the loads that the function does not use.
            first = read(x[0], at), read(x[1], at), read(x[2], at), read(x[3], at)
            last = read(x[4], at), read(x[5], at), read(x[6], at), read(x[7], at)
            write_each(x, at, function(first + last, numbers, is_single))

        return portable(follow)


CHAINS: list[Chain] = []


def _chain(*targets: int) -> Callable[[ChainFunction], Chain]:
    def declare(function: ChainFunction) -> Chain:
        CHAINS.append(Chain(portable(function), targets))
        return CHAINS[-1]

    return declare


@portable
def _held(x: float, is_single: bool) -> float:
    """Round as a tensor would. A float32 sum, product or quotient is unharmed by float64 first."""
    return to_single(x) if is_single else x


@portable
def _held_pair(x: Pair, is_single: bool) -> float:
    return to_single(to_odd(x)) if is_single else x[0]


@_chain(0, 2, 3)
def adam(elements: Elements, numbers: Numbers, is_single: bool) -> Results:
    """Return the new weight, mean and square.

    shrink is AdamW's factor for the weight, or 1. penalty is Adam's weight decay, or 0.
    """
    weight, grad, mean, square = elements[:4]
    shrink, penalty, beta1, beta2, correction, eps, rate = numbers
    weight = _held(weight * _held(shrink, is_single), is_single)
    if penalty != 0:
        grad = _held_pair(_add_multiple(grad, weight, penalty), is_single)
    mean = _held(_lerp(mean, grad, 1 - beta1), is_single)
    square = _held(square * _held(beta2, is_single), is_single)
    square = _held(_add_product(square, grad, grad, 1 - beta2), is_single)
    root = _held(_held(_sqrt(square), is_single) / _held(correction, is_single), is_single)
    root = _held(root + _held(eps, is_single), is_single)
    return _add_quotient(weight, mean, root, -rate), mean, square


@_chain(*range(5, 12))
def lstm_cell(elements: Elements, _: Numbers, is_single: bool) -> Results:
    """Return the hidden state, the memory, and what lstm_slopes needs."""
    enter, forget, candidate, leave, previous = elements[:5]
    enter, forget = _held(_sigmoid(enter, 1.0), is_single), _held(_sigmoid(forget, 1.0), is_single)
    candidate = _held_pair(tanh(candidate), is_single)
    leave = _held(_sigmoid(leave, 1.0), is_single)
    memory = _held(forget * previous, is_single) + _held(enter * candidate, is_single)
    squashed = _held_pair(tanh(_held(memory, is_single)), is_single)
    return leave * squashed, memory, enter, forget, candidate, leave, squashed


@_chain(*range(8, 13))
def lstm_slopes(elements: Elements, _: Numbers, is_single: bool) -> Results:
    """Return the gradients of the four gates and of the previous memory."""
    to_hidden, to_memory, previous, enter, forget, candidate, leave, squashed = elements
    through = _tanh_slope(_held(to_hidden * leave, is_single), squashed)
    to_memory = _held(to_memory + _held(through, is_single), is_single)
    return (
        _sigmoid_slope(_held(to_memory * candidate, is_single), enter),
        _sigmoid_slope(_held(to_memory * previous, is_single), forget),
        _tanh_slope(_held(to_memory * enter, is_single), candidate),
        _sigmoid_slope(_held(to_hidden * squashed, is_single), leave),
        to_memory * forget,
    )
