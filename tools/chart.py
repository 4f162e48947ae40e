"""Draws the README's chart from docs/performance.md. Usage: python -m tools.chart"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
# Each bar's label, and how its row starts.
BARS = {
    "Scatter 11,000 rows of 16 *": "scatter 11,000 x 16 ",
    "Scatter 1e6 rows of 64": "scatter float32, 1e6 x 64 into 1e5 ",
    "Scatter 11,000 numbers *": "scatter 11,000 into",
    "Scatter 1e7 numbers": "scatter float32, 1e7 into 1e5 ",
    "Sum of 1,000 *": "sum of 1,000",
    "Sum of 3e7": "sum float32, 3e7 ",
    "Matrix product, 600 x 96 x 96 *": "matmul 600 x 96 x 96",
    "Matrix product, 1024³": "matmul float32, 1024",
    "GIN training step, 32 molecules *": "GIN step",
    "GAT training step, 2,600 nodes *": "GAT step, subgraphs",
    "GCN training step, 1e5 nodes": "GCN step, 1e5",
    "Small BERT training step *": "BERT step, 3 layers",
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
