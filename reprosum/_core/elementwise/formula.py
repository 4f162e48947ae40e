"""A formula maps a few float64 to one. Each back end applies it to arrays, and rounds once."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from reprosum._core.formats import to_odd
from reprosum._core.machine import portable

MAX_OPERANDS = 6

Operands = tuple[float, float, float, float, float, float]
# Its second argument says that the result will be rounded to fewer bits.
Evaluator = Callable[[Operands, bool], float]

FORMULAS: dict[str, "Formula"] = {}


def _evaluator(function: Callable[..., Any]) -> Evaluator:
    signature = inspect.signature(function)
    count = len(signature.parameters)

    def of_float(operands: Operands, is_narrow: bool) -> float:
        return function(*operands[:count])  # type: ignore[no-any-return]

    def of_pair(operands: Operands, is_narrow: bool) -> float:
        pair = function(*operands[:count])
        return to_odd(pair) if is_narrow else pair[0]

    return portable(of_float if signature.return_annotation is float else of_pair)


class Formula:
    """A portable function that returns a float, or a normalised pair.

    Where the first operand's magnitude is not below a limit, another function may take over.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        limit: float = math.inf,
        beyond: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.function, self.limit = function.__name__, function, limit
        self.evaluate, self.beyond = _evaluator(function), _evaluator(beyond or function)
        self.has_limit = beyond is not None
        FORMULAS[self.name] = self


def formula(function: Callable[..., Any]) -> Formula:
    return Formula(portable(function))
