"""Describes a layer, batch or group norm, whose arrays have no gaps and are read as they lie."""

from typing import NamedTuple


class Sharing(NamedTuple):
    """How the input shares some values: element i has value number i // repeats % period."""

    repeats: int
    period: int


class Norm(NamedTuple):
    """How a norm's input shares its values. The repeats of one sharing divide the other's."""

    statistics: Sharing
    parameters: Sharing
    size: int  # of the input, and above 0
