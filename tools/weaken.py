"""Weakens each error bound in turn, in a copy of the package, and checks that a test then fails.

python -m tools.weaken [part of a path]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCALAR = "tests/bounds/test_scalar.py"
SUMS, LAYERS = "tests/bounds/test_sums.py -k ", "tests/bounds/test_layers.py -k "
PRODUCTS, LADDER = "tests/cpu/test_matmul_bounds.py -k ", "tests/cpu/test_ladder.py -k "
BRACKETS = "tests/torch/test_fusions.py -k a_bracket_holds"

# For each file: (the bound, a weaker one, the tests that aim at it).
WEAKENINGS = {
    "_core/summation/estimate.py": [
        (
            "error)\n    return high, low, slack + abs(dropped)",
            "error)\n    return high, low, slack",
        ),
        ("[1])\n    return high, low, slack + abs(dropped)", "[1])\n    return high, low, slack"),
        ("slack + other[2]", "slack"),
        ("slack * abs(factor)", "slack"),
        ("new_slack + abs(dropped) + ", "new_slack + "),
        (" + abs(fma(low, factor, -from_low))", ""),
        ("underflow_loss(high, factor, new_high) + ", ""),
        (" + underflow_loss(low, factor, from_low)", ""),
        ("lost += underflow_loss(slack, factor, new_slack)", "pass"),
        ("slack += abs(dropped) + ", "slack += "),
        (" + abs(fma(-new_low, count, rest))", ""),
        (" + underflow_loss(slack, count, new_slack)", ""),
        ("2.25 * slack", "1.9 * slack"),
        ("2.25 * doubt", "1.9 * doubt"),
        (" + abs(rest) * FOUR_ROUNDOFFS", ""),
        (" + abs(total) * FOUR_ROUNDOFFS", ""),
    ],
    "_core/summation/drift.py": [
        ("power_of_two(-52)", "power_of_two(-55)"),
        (" + UNDERFLOW_LOSS if", " if"),
        ("drift + underflow_loss(x, y, product(x, y))", "drift"),
        ("underflow_loss(x, y, rounded)", "0.0"),
    ],
    "_core/summation/moments.py": [
        ("new_slack += doubt + ", "new_slack += "),
        (" + underflow_loss(size, slack, doubt)", ""),
        ("slack + abs(excess) * _SIXTEEN_ROUNDOFFS", "slack"),
        ("doubt / divisor", "doubt / divisor / 4"),
        (" & (slack <= high * _SIXTEEN_ROUNDOFFS)", ""),
        ("4 * most", "most"),
        (" + 2 * variance[2]", ""),
    ],
    "_core/summation/bins.py": [("2 * BLOCK_BITS - 54", "2 * BLOCK_BITS - 58")],
    "_core/summation/limbs.py": [("math.inf if (held", "0.0 if (held")],
    "_core/summation/slices.py": [
        ("1 + power_of_two(-28)", "1 + power_of_two(-31)"),
        ("ours[NORM] * theirs[DROPPED] + ", ""),
        (" + ours[DROPPED] * theirs[NORM]", ""),
        ("new_slack + lost + ", "new_slack + "),
        (" + underflow_loss(slack, 1.0, new_slack)", ""),
        ("1.001 * power_of_two(-54)", "power_of_two(-55)", PRODUCTS + "covers_the_worst"),
        ("UNITS = power_of_two(53)", "UNITS = power_of_two(54)", PRODUCTS + "called_exact"),
        ("1.01 / math.sqrt", "0.5 / math.sqrt", PRODUCTS + "square_of_a_slice"),
    ],
    "_core/elementwise/brackets.py": [
        ("power_of_two(-47)", "power_of_two(-54)", BRACKETS),
        ("power_of_two(-20)", "power_of_two(-10)", LAYERS + "erfinv"),
        ("power_of_two(-44)", "power_of_two(-50)", BRACKETS),
    ],
    "_engine/averages.py": [("_ERROR = 2.0**-96", "_ERROR = 0.0", SUMS + "average")],
    "_engine/block_products.py": [
        ("53 - length", "55 - length", "tests/libraries/test_dask.py -k fill_their_bits")
    ],
    "cpu/sums/across_outputs.py": [
        ("broadcast(2.0**-43)", "broadcast(0.0)", SUMS + "across-f4"),
        ("precision - 48", "precision - 52", LADDER + "plain_sums"),
        ("SLACK, slack)", "SLACK, broadcast(0.0))", SUMS + "across-f8"),
    ],
    "cpu/sums/along_terms.py": [("else bins.low_bin_error(grid)", "else 0.0", LADDER + "slack")],
    "cpu/sums/dot_products.py": [
        ("products.slack_of(lane_of(drift, 0))", "0.0", SUMS + "dot-f8"),
        ("products.slack_of(tile[SLACK + i])", "0.0", SUMS + "dots"),
        ("lane_of(low, 0), lane_of(slack, 0))", "lane_of(low, 0), 0.0)", SUMS + "own"),
    ],
    "cpu/scatter/few.py": [("planes[slack + i]\n        ", "0.0\n        ", SUMS + "scatter")],
    "cpu/scatter/table_adds.py": [("abs(lane_of(dropped, j))", "0.0", SUMS + "tables")],
    "cpu/statistics/prefixes.py": [
        ("filled + i, (high, low, slack)", "filled + i, (high, low, 0.0)", SUMS + "running-f4"),
        ("SLACK + i, slack)", "SLACK + i, slack - slack)", SUMS + "running"),
    ],
    "cpu/matmul/proving.py": [
        ("norms[i], unit * units[i], rate)", "norms[i], unit * units[i], 0.0)", SUMS + "blas-f4"),
        ("+= norm * norms[i]", "+= 0.0", SUMS + "blas-f8"),
        ("sizes[i], unit * units[i]", "sizes[i], 16 * unit * units[i]", PRODUCTS + "remainders"),
    ],
    "cpu/matmul/plain_proof.py": [
        ("2.25 * slack + norm * estimate.FOUR_ROUNDOFFS", "0.0", SUMS + "own-f4"),
        ("slack * rest[i]", "0.0", SUMS + "own-f4"),
        ("abs(value) * estimate.FOUR_ROUNDOFFS", "0.0", SUMS + "bias"),
    ],
    "cpu/matmul/compressed.py": [("drift.slack_of(doubt)", "0.0", SUMS + "sparse-f4")],
    "cpu/layers/norm_rows.py": [
        ("settle_closely(high, low, slack,", "settle_closely(high, low, 0.0,", LAYERS + "norms"),
        ("2 * pitch, slack)", "2 * pitch, broadcast(0.0))", LAYERS + "norms"),
    ],
    "cpu/layers/lanes.py": [("lane_of(sums[2], i)", "0.0", LAYERS + "softmax")],
    "cpu/layers/softmax.py": [("slack, FLOAT64)", "0.0, FLOAT64)", LAYERS + "softmax")],
    "cpu/layers/bags.py": [
        ("SLACK + i, state[2])", "SLACK + i, zero)", LAYERS + "bag"),
        ("drift.slack_of(sums[SLACK + i])", "0.0", LAYERS + "bag"),
    ],
    "cpu/layers/depthwise.py": [
        ("rate * sizes[i]", "0.0", LAYERS + "depthwise"),
        ("slack, format_of(like)", "0.0, format_of(like)", LAYERS + "depthwise"),
        ("drift.slack_of(state[2 * LANES + i])", "0.0", LAYERS + "depthwise"),
    ],
    "cpu/layers/distances.py": [("power_of_two(-52)", "power_of_two(-56)", LAYERS + "distance")],
    "_engine/totals.py": [
        ("HEADROOM = 31", "HEADROOM = 20", "tests/cuda/test_graphs.py -k outgrows"),
        ("_A_PRODUCT = 8", "_A_PRODUCT = 1", "tests/cuda/test_on_the_device.py -k load_of"),
    ],
    "cuda/layers.py": [
        ("divide(*value, ", "divide(value[0], value[1], 0.0, ", LAYERS + "emulator")
    ],
    "cuda/matmul/proving.py": [
        ("units, rate)", "units, 0.0)", SUMS + "back_end"),
        ("slack += rate *", "slack += 0.0 *", SUMS + "back_end"),
    ],
    "cuda/matmul/residues.py": [
        ("dropped if is_usual", "0.0 if is_usual", "tests/cuda/test_residues.py"),
        ("1 - power_of_two(-9)", "1 + power_of_two(-6)", "tests/cuda/test_residues.py"),
    ],
    "cuda/runtime/teams.py": [("exchange_float(value[2], distance)", "0.0", SUMS + "back_end")],
    "cuda/scatter/table_rounding.py": [("value[2] + doubt", "value[2]", SUMS + "back_end")],
    "torch/_exact/pending.py": [
        ("1.02 * 2.0**-53", "0.9 * 2.0**-53", LAYERS + "pending"),
        ("DEPTH + additions", "additions", LAYERS + "pending"),
        ("DEPTH + additions", "DEPTH", LAYERS + "pending"),
    ],
    "torch/_exact/rounding.py": [
        (
            "total, error = estimate",
            "total, error = estimate[0], estimate[1] * 0",
            LAYERS + "lost_terms",
        )
    ],
}


def is_noticed(copy: Path, name: str, old: str, new: str, tests: str = SCALAR) -> bool:
    path = copy / "reprosum" / name
    source = path.read_text()
    path.write_text(source.replace(old, new))
    try:
        command = [sys.executable, "-B", "-m", "pytest", "-x", "-q", *tests.split()]
        command += ["--deselect", f"{SCALAR}::test_each_weakening_finds_its_bound_in_the_source"]
        report = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout
    finally:
        path.write_text(source)
    return "AssertionError" in report and "1 failed" in report


def main(chosen: str = "") -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in "reprosum", "tests", "tools":
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in filter(lambda x: chosen in x, WEAKENINGS):
            for row in WEAKENINGS[name]:
                was_noticed = is_noticed(copy, name, *row)
                missed += not was_noticed
                print("noticed" if was_noticed else "MISSED ", name, repr(row[0]), flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
