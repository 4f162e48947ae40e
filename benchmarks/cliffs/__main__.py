"""Usage: python -m benchmarks.cliffs [REGEX], for the rows that match. They start with a word:
op, data or case.
"""

import sys
import warnings

import torch

import reprosum as rs
from benchmarks.cliffs import cases, data, ops


def main(pattern: str = "") -> None:
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    warnings.simplefilter("ignore", UserWarning)  # of ops in beta
    for part in cases, data, ops:
        part.run(pattern)


if __name__ == "__main__":
    main(*sys.argv[1:])
