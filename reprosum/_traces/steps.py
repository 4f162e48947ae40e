"""Compares the steps of a run, one by one, with those of a stored trace."""

import itertools
from collections.abc import Iterator

from reprosum._traces.file import Reader, StepRecord


class StepCheck:
    """The run may begin and end at any step. Its first that is also stored lines the two up."""

    def __init__(self, stored: Reader) -> None:
        self.stored, self.compared = stored, range(0)
        self.is_past_the_end = False
        self._rest: Iterator[StepRecord] | None = None
        self._names: dict[str, list[str]] = {}

    def _line_up(self, ours: StepRecord) -> str | None:
        is_known, others = False, False
        for theirs in (records := self.stored.steps()):
            is_known, others = is_known or theirs.layout == ours.layout, True
            if theirs.layout == ours.layout and theirs.number >= ours.number:
                if theirs.number == ours.number:
                    self._rest = itertools.chain([theirs], records)
                return None
        self._rest = iter(())
        return _other_parameters(ours) if others and not is_known else None

    def difference(self, ours: StepRecord) -> str | None:
        """Describe how this step differs from the stored one, if there is one and it does."""
        names = self._names.setdefault(ours.layout, ours.names)
        if self._rest is None and (problem := self._line_up(ours)):
            return problem
        if self._rest is None:
            return None
        if (theirs := next(self._rest, None)) is None:
            self.is_past_the_end = True
            return None
        if theirs.layout != ours.layout:
            return _other_parameters(ours)
        if theirs.number != ours.number:
            return (
                f"The runs part where one takes step {ours.number}, and the other {theirs.number}."
            )
        pairs = itertools.zip_longest(ours.hashes, theirs.hashes)
        if differing := [at for at, (a, b) in enumerate(pairs) if a != b]:
            name = names[differing[0]] if differing[0] < len(names) else "a parameter"
            share = f"{len(differing)} of its {len(ours.hashes)} hashes differ"
            return f"The runs part at step {ours.number}, in {name} ({share})."
        self.compared = range(
            self.compared.start if self.compared else ours.number, ours.number + 1
        )
        return None

    def unfinished(self) -> str | None:
        """Say why the run has not been shown to agree, now that it has ended."""
        if self.is_past_the_end and self.stored.is_damaged():
            return f"{self.stored.path} {self.stored.ending()}, so the later steps are unchecked."
        if not self.compared:
            return f"No step was compared: the run took none that {self.stored.path} has."
        return None


def _other_parameters(ours: StepRecord) -> str:
    return (
        f"The runs part at step {ours.number}, where their optimisers hold parameters of other "
        "shapes or dtypes, or in another order."
    )
