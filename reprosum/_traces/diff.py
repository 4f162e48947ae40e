"""Finds the first op or step at which two traces part, and says what happened there."""

import itertools
import math
import sys
from collections.abc import Iterator

from reprosum._traces.file import NotATrace, Reader, Record, TensorFields
from reprosum._traces.steps import StepCheck

EQUAL, DIFFERENT, NO_VERDICT = range(3)

# A record, after its place in the file.
Placed = tuple[float, Record | None]


def of_thread(trace: Reader, thread: int | None) -> Iterator[Placed]:
    numbered = enumerate(trace.records()) if thread is not None else ()
    return ((place, record) for place, (whose, record) in numbered if whose == thread)


def _content(tensors: list[TensorFields]) -> list[list[str]]:
    """Return what is compared of each tensor: all but its name.

    Names and places only explain: a run of an edited or moved script can still be equal.
    """
    return [tensor[1:] for tensor in tensors]


def are_equal(a: Record | None, b: Record | None) -> bool:
    if a is None or b is None or (a.op, a.settings) != (b.op, b.settings):
        return False
    return _content(a.inputs) == _content(b.inputs) and _content(a.outputs) == _content(b.outputs)


def where(record: Record) -> list[str]:
    stage = f"backward pass, {record.node}" if record.node else "forward pass"
    rows = ("op", f"{record.op} ({stage})"), ("module", record.module), ("source", record.line)
    return [f"  {label}: {text}" for label, text in rows if text]


def _differing(role: str, ours: list[TensorFields], theirs: list[TensorFields]) -> list[str]:
    pairs = itertools.zip_longest(ours, theirs, fillvalue=["", "nothing", ""])
    return [
        f"  {role} {a[0] or b[0]}: {a[1]} {a[2]} against {b[1]} {b[2]}".rstrip()
        for a, b in pairs
        if a[1:] != b[1:]
    ]


def _cause(a: Record, b: Record) -> list[str]:
    if a.op != b.op:
        return ["The runs call different ops here. The second run has:", *where(b)]
    if inputs := _differing("input", a.inputs, b.inputs):
        origin = "It came from before the trace, or from outside torch."
        return [f"It was handed a tensor that already differed. {origin}", *inputs]
    if a.settings != b.settings:
        return ["It was handed a number or an option that already differed."]
    hint = " It is a random op, so compare the seeds." if a.is_random else ""
    outputs = _differing("output", a.outputs, b.outputs)
    return [f"It computed differently, from equal inputs.{hint}", *outputs]


def parting(count: int, a: Record, b: Record) -> list[str]:
    """Describe two ops that differ, after that many that agreed."""
    return [f"The runs part at op {count + 1}.", *where(a), *_cause(a, b)]


def _report(traces: list[Reader], count: int, a: Record | None, b: Record | None) -> list[str]:
    if a is not None and b is not None:
        return parting(count, a, b)
    shorter, longer = traces if a is None else traces[::-1]
    ends = shorter.ending()
    return [
        f"They agree for {count} ops. There {shorter.path} {ends}, and {longer.path} goes on:",
        *where(a or b),  # type: ignore[arg-type]
    ]


def _other_settings(traces: list[Reader]) -> list[str]:
    ours, theirs = (trace.about for trace in traces)
    settings = [key for key in ours if ours[key] != theirs.get(key)]
    return [f"The runs also differ in {x}: {ours[x]} against {theirs.get(x)}." for x in settings]


def _compare_steps(traces: list[Reader]) -> tuple[int, list[str]]:
    """Compare the steps that both have, since one run may have been stopped or resumed."""
    check = StepCheck(traces[1])
    for record in traces[0].steps():
        if difference := check.difference(record):
            return DIFFERENT, [difference, *_other_settings(traces)]
    if traces[0].is_damaged():
        return NO_VERDICT, [f"{traces[0].path} {traces[0].ending()}, so the rest is unknown."]
    if problem := check.unfinished():
        return NO_VERDICT, [problem]
    first, last = check.compared[0], check.compared[-1]
    return EQUAL, [f"The traces are equal in the steps that both have: {first} to {last}."]


def compare(first: str, second: str) -> tuple[int, list[str]]:
    """Return the exit status, and the lines of the verdict. Raises NotATrace.

    Threads interleave by chance, so each is compared apart, paired in the order of their starts.
    """
    traces = [Reader(first), Reader(second)]
    if traces[0].every != traces[1].every:
        return NO_VERDICT, [f"{x.path} has a line for every {x.every}." for x in traces]
    if traces[0].every == "step":
        return _compare_steps(traces)
    threads = [sorted({thread for thread, _ in trace.records()}) for trace in traces]
    partings, total = [], 0
    for number, pair in enumerate(itertools.zip_longest(*threads)):
        streams = itertools.zip_longest(*map(of_thread, traces, pair), fillvalue=(math.inf, None))
        for count, ((place, a), (other_place, b)) in enumerate(streams):
            if not are_equal(a, b):
                lines = _report(traces, count, a, b)
                lines[1:1] = [f"  thread: number {number + 1} of those traced"] if number else []
                partings.append((a is None or b is None, min(place, other_place), lines))
                break
            total += 1
    if not partings:
        ends = [f"{x.path} {x.ending()}, and was read that far." for x in traces if not x.is_whole]
        # Two runs that were both killed may have parted just afterwards.
        if any(x.hides_ops() for x in traces) or not any(x.is_whole for x in traces):
            return NO_VERDICT, [f"They agree for {total} ops, but the rest is unknown.", *ends]
        return EQUAL, [f"The traces are equal: {total} ops.", *ends]
    return DIFFERENT, [*min(partings)[2], *_other_settings(traces)]


def main(first: str, second: str) -> int:
    try:
        status, lines = compare(first, second)
    except NotATrace as error:
        print(error, file=sys.stderr)
        return NO_VERDICT
    print(*lines, sep="\n")
    return status
