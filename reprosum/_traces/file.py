"""A trace's lines. docs/traces.md defines the format, which must stay readable."""

import itertools
import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

FORMAT = "reprosum trace"
# A trace of ops keeps the version that older releases can read.
VERSIONS = {"op": 1, "step": 2}
_HEADER_BYTES, _END = 1 << 16, {"end": True}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class NotATrace(Exception):
    """A file cannot be read as a trace. The message names the file and says why."""


# An input or output: [name, dtype and shape, hash], the hash empty if unread.
TensorFields = list[str]


class Record(NamedTuple):
    """One op of a trace."""

    op: str
    is_random: bool
    node: str  # the autograd node that ran it, if it is part of a backward pass
    module: str
    line: str
    settings: str  # the hash of the arguments that are not tensors
    inputs: list[TensorFields]
    outputs: list[TensorFields]


class StepRecord(NamedTuple):
    """An optimiser's parameters after one step."""

    number: int
    layout: str  # the hash of their dtypes and shapes
    hashes: list[str]
    names: list[str]  # for each hash, in the first line of this layout


def op_line(thread: int, head: str, settings: str, inputs: str, outputs: str) -> str:
    """head is the opening of a Record. The inputs and outputs are JSON, joined by commas."""
    return f'[{thread},{head[1:]}"{settings}",[{inputs}],[{outputs}]]'


def opening(*fields: object) -> str:
    """Return a list's first fields as text, to be kept: encoding is much of a small op's cost."""
    return f"{_encode(fields)[:-1]},"


class Writer:
    """Writes a trace file.

    Each line is one unbuffered write, so that a crash loses none and a fork repeats none.
    """

    def __init__(self, path: str | os.PathLike[str], every: str = "op", **about: object) -> None:
        self._file = open(os.fspath(path), "wb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._write(_encode({"format": FORMAT, "version": VERSIONS[every], **about}))
        _writers.add(self)

    def _write(self, line: str) -> None:
        rest = f"{line}\n".encode()
        with self._lock:
            while rest and not self._file.closed:
                rest = rest[self._file.write(rest) :]

    def add(self, thread: int, head: str, settings: str, inputs: str, outputs: str) -> None:
        self._write(op_line(thread, head, settings, inputs, outputs))

    def add_step(self, record: StepRecord) -> None:
        self._write(_encode(record))

    def close(self) -> None:
        try:
            self._write(_encode(_END))
        finally:
            with self._lock:
                self._file.close()

    def abandon(self) -> None:
        """Close a forked child's copy of the file, without marking the trace's end."""
        self._lock = threading.Lock()
        self._file.close()


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _abandon_all() -> None:
    for writer in _writers:
        writer.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_record(fields: object) -> bool:
    kinds = [int, str, bool, str, str, str, str, list, list]
    if not isinstance(fields, list) or list(map(type, fields)) != kinds:
        return False
    return all(isinstance(x, list) and len(x) == 3 for x in (*fields[-2], *fields[-1]))


def _is_step(fields: object) -> bool:
    return isinstance(fields, list) and list(map(type, fields)) == [int, str, list, list]


def _rereadable(path: str) -> IO[bytes]:
    """Open a file, or a temporary copy of a pipe, which can be read only once."""
    file = open(path, "rb")  # noqa: SIM115
    if file.seekable():
        return file
    with file:
        shutil.copyfileobj(file, copy := tempfile.TemporaryFile())  # noqa: SIM115
    copy.seek(0)
    return copy


class Reader:
    """Reads a trace file, one line at a time.

    Where the ops end is known once they have been read that far.
    """

    def __init__(self, path: str) -> None:
        self.path, self.is_whole = path, False
        self._damaged_line = 0
        self._partial_line = b""  # what there is of a last line that a crash cut short
        try:
            self._file = _rereadable(path)
            weakref.finalize(self, self._file.close)
            header = _parsed(self._file.readline(_HEADER_BYTES))
        except OSError as error:
            raise NotATrace(f"{path} cannot be read: {error.strerror}") from None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise NotATrace(f"{path} is not a trace: it does not start with a trace's header")
        kinds = [kind for kind, number in VERSIONS.items() if number == header.get("version")]
        if not kinds:
            raise NotATrace(
                f"{path} has format version {header.get('version')}, but this release reads only "
                f"up to version {max(VERSIONS.values())}: it needs a newer reprosum"
            )
        self.about: dict[str, Any] = header
        self.every, self._start = kinds[0], self._file.tell()

    def _lines(self, is_valid: Callable[[object], bool]) -> Iterator[list[Any]]:
        """Yield each line's fields, up to the end or the first line that is cut or damaged.

        Several of these may be under way at once.
        """
        place = self._start
        for number in itertools.count(2):
            self._file.seek(place)
            place += len(line := self._file.readline())
            if is_valid(fields := _parsed(line)):
                yield fields
                continue
            if fields == _END and not self._file.read(1):
                self.is_whole = True
            elif line.endswith(b"\n"):
                self._damaged_line = number + (fields == _END)
            else:
                self._partial_line = line
            return

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield each op with its thread."""
        return ((fields[0], Record(*fields[1:])) for fields in self._lines(_is_record))

    def steps(self) -> Iterator[StepRecord]:
        return map(StepRecord._make, self._lines(_is_step))

    def is_damaged(self) -> bool:
        return bool(self._damaged_line)

    def hides_ops(self) -> bool:
        """Say whether a damaged or partial line may have been an op."""
        return bool(self._damaged_line) or not _encode(_END).encode().startswith(self._partial_line)

    def ending(self) -> str:
        """Say how the file ends, as a phrase that follows its name."""
        if self._damaged_line:
            return f"is damaged at line {self._damaged_line}"
        return "ends" if self.is_whole else "is cut short"
