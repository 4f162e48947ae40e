"""Draws the README's chart from docs/performance.md. Usage: python -m tools.chart"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
# Each bar's label, and how its row starts.
BARS = {
    "Scatter 1e4 rows of 16": "scatter 1e4 x 16 ",
    "Scatter 1e6 rows of 64": "scatter float32, 1e6 x 64 into 1e5 ",
    "Scatter 1e4 numbers": "scatter 1e4 into",
    "Scatter 1e7 numbers": "scatter float32, 1e7 into 1e5 ",
    "Sum of 1e3": "sum of 1e3",
    "Sum of 3e7": "sum float32, 3e7 ",
    "Matrix product, 32 x 64 x 64": "matmul 32 x 64 x 64",
    "Matrix product, 1024³": "matmul float32, 1024",
    "GCN training step, 2,700 nodes": "GCN step, the size of Cora",
    "GCN training step, 1e5 nodes": "GCN step, 1e5",
    "MLP training step": "MLP step",
    "BERT training step": "BERT step",
}


def main() -> None:
    rows = (DOCS / "performance.md").read_text().splitlines()
    ratios = [
        next(float(row.split("|")[4]) for row in rows if row.startswith(f"| {start}"))
        for start in BARS.values()
    ]
    figure, axes = plt.subplots(figsize=(7, 4.4), layout="tight")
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
