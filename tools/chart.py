"""Draws the README's chart from docs/performance.md. Usage: python -m tools.chart"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
# Each bar's label, and how its row starts.
BARS = {
    "Scatter 1e7 numbers into 1e5 cells": "scatter float32, 1e7 into 1e5 ",
    "Scatter 1e6 rows of 64": "scatter float32, 1e6 x 64 into 1e5 ",
    "Sum of 3e7": "sum float32, 3e7 ",
    "Matrix product, 1024³": "matmul float32, 1024",
    "GCN training step, in the mode": "GCN step",
    "BERT training step, in the mode": "BERT step",
}


def main() -> None:
    rows = (DOCS / "performance.md").read_text().splitlines()
    ratios = [
        next(float(row.split("|")[4]) for row in rows if row.startswith(f"| {start}"))
        for start in BARS.values()
    ]
    figure, axes = plt.subplots(figsize=(7, 2.8), layout="tight")
    axes.bar_label(axes.barh(list(BARS), ratios, color="#3b75af"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle=":")
    axes.set(
        xlabel="our time over the fastest inexact routine's (lower is better)",
        xlim=(0, max(ratios) * 1.12),
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
