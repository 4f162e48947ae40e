"""The kinds of call. They cross torch's dispatcher as integers, so compare them with ==."""

import enum


class Reduce(enum.IntEnum):
    """What to make of each output's terms. A scatter takes the first two."""

    SUM = 0
    MEAN = 1
    NANSUM = 2
    NANMEAN = 3
    VARIANCE = 4
    NORM = 5
    DEVIATION = 6


MEANS, SKIP_NAN = (Reduce.MEAN, Reduce.NANMEAN), (Reduce.NANSUM, Reduce.NANMEAN)


class Call(enum.IntEnum):
    """The public function behind a scatter, which decides how its index is read and reported."""

    SCATTER_ADD = 0
    INDEX_ADD = 1
    SCATTER = 2
    SEGMENT_CSR = 3
    BINCOUNT = 4
