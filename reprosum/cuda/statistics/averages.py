"""Weighted averages: two exact sums, and their quotient rounded once."""

from typing import cast

import numpy as np

from reprosum._core.summation import wide
from reprosum._jobs.dtypes import DType
from reprosum.cuda.common import finish
from reprosum.cuda.common.arrays import DeviceArray, empty, zeros
from reprosum.cuda.common.layout import Target, locate
from reprosum.cuda.runtime.elements import format_of, write_bits
from reprosum.cuda.runtime.jit import Address, Kernel
from reprosum.cuda.runtime.primitives import store, thread_number, words_at
from reprosum.cuda.scatter import faults
from reprosum.cuda.statistics.strategy import MAX_STATES
from reprosum.cuda.sums import exact, ladder
from reprosum.cuda.sums.ladder import Work

_NO_WEIGHT = "the weights of an average add up to zero"


@Kernel
def divide_states(target: Target, above: Address, below: Address, report: Address) -> None:
    if thread_number() < target.shape.size:
        output = finish.output_at(target, locate(target.shape, thread_number()))
        own, fmt = thread_number() * exact.STATE_BYTES, format_of(output.code)
        bits, is_defined = wide.ratio(words_at(above + own), words_at(below + own), fmt)
        write_bits(output.address, output.code, bits)
        if not is_defined:
            store(report + 8 * faults.FAULT, 1)


def average(x: DeviceArray, weights: DeviceArray, dtype: DType) -> DeviceArray:
    """Both are real, and (output, term)."""
    gpu, report = x.gpu, zeros(x, (2,), np.int64)
    out = empty(x, x.shape[:1], dtype).fill_bytes(0xFF)  # all open
    for tile in Work(out, x, weights).tiles(MAX_STATES) if out.size else ():
        share = ladder.share_open(gpu, tile.out.size, x.shape[1])
        states = zeros(x, (2, tile.out.size, wide.WORDS), np.int64)
        for number, work in enumerate([tile, Work(tile.out, cast(DeviceArray, tile.factor))]):
            (terms, target), own = work.describe(), share._replace(states=states[number].address)
            gpu.launch(exact.sum_exactly, ladder.threads_of(share), terms, target, own)
        given = states[0].address, states[1].address, report.address
        gpu.launch(divide_states, tile.out.size, target, *given)
    if gpu.reports_late():
        faults.defer(gpu, report.address, (ZeroDivisionError, _NO_WEIGHT))
    elif report.to_host()[faults.FAULT]:
        raise ZeroDivisionError(_NO_WEIGHT)
    return out
