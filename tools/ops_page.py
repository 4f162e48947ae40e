"""Prints docs/ops.md from the mode's table."""

import collections
import textwrap
from collections.abc import Iterable

from reprosum.torch._ops.safe import SAFE_GROUPS
from reprosum.torch._ops.table import COMPOSITES, DERIVATIVES, REPLACED, Kind

# How many of OpInfo's ops run, and of how many. The sweep's test holds these to what it finds.
OP_INFO_COUNTS = 626, 678
_INTRODUCTION = f"""# The ops of the torch mode

Written by `make ops-page` from the mode's table. Each name stands for all its overloads, and for
its in-place, `out=` and `_foreach` forms. An op that torch builds from others, such as `outer`,
`cross_entropy` or `l1_loss`, is covered if those are. [The recipes' page](recipes.md) says
what the kinds mean, and where an exact op has a form that is a recipe.

Of the {OP_INFO_COUNTS[1]} ops in torch 2.14's OpInfo database that have float32 samples on a CPU, \
{OP_INFO_COUNTS[0]} run in the
mode, forward and backward. The sweep counts them. Most of the rest are Bessel functions and
orthogonal polynomials.
"""
_SAFE = """## Safe

Views are safe. So are torch's own ops that neither take nor give floats, unless they compute with a
quantised tensor. So are these.
"""
_HEADINGS = {
    Kind.EXACT: "Exact",
    Kind.RECIPE: "Recipes",
    Kind.ORDERED: "Ties settled",
}


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(
        ", ".join(f"`{name}`" for name in sorted(names, key=lambda x: x.lstrip("_"))), 100
    )


def page() -> str:
    kinds, sections = collections.defaultdict(list), [_INTRODUCTION]
    for name, rule in (REPLACED | COMPOSITES).items():
        kinds[rule.kind].append(name)
    sections += [f"## {heading}\n\n{_listed(kinds[kind])}\n" for kind, heading in _HEADINGS.items()]
    sections.append(f"## Caught above autograd\n\n{_listed(COMPOSITES | DERIVATIVES)}\n")
    sections.append(_SAFE)
    sections += [f"**{group}.**\n{_listed(names)}\n" for group, names in SAFE_GROUPS.items()]
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
