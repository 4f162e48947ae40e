"""Describes a layer, batch or group norm, whose arrays have no gaps and are read as they lie."""

from typing import NamedTuple


class Sharing(NamedTuple):
    """Element i of the input has value number i // repeats % period."""

    repeats: int
    period: int


class Norm(NamedTuple):
    """The repeats of one sharing divide those of the other."""

    statistics: Sharing
    parameters: Sharing
    size: int  # of the input, and above 0
