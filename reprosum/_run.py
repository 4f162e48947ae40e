"""Runs an unmodified script or module in the mode, as `python` itself would run it."""

import argparse
import atexit
import contextlib
import os
import runpy
import sys

_LAUNCHERS = "torch.distributed.run", "torch.distributed.launch", "torchrun"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="PATH", help="write a trace; a rank's is PATH.RANK")
    parser.add_argument("--every", choices=["op", "step"], default="op", help="a trace's line")
    parser.add_argument("--expect", metavar="PATH", help="stop where the run leaves this trace")
    parser.add_argument("--plain", action="store_true", help="leave the mode off, to trace torch")
    parser.add_argument(
        "--allow", metavar="OP", action="append", default=[], help="let torch run this op"
    )
    parser.add_argument("--unsupported", choices=["raise", "warn"], default="raise")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("program", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)


def main(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    """The script's exit, or its exception, is the process's."""
    program = given.program[1:] if given.program[:1] == ["--"] else given.program
    if not program:
        parser.error("name a script, or a module after -m")
    if os.path.basename(program[0]) in _LAUNCHERS:
        parser.error("its ranks would run plain torch; use torchrun [options] -m reprosum run ...")
    if not (given.is_module or os.path.exists(program[0])):
        parser.error(f"there is no file {program[0]}")
    import reprosum.torch as rt

    blocks, rank = contextlib.ExitStack(), os.environ.get("RANK")
    try:
        if not given.plain:
            rt.enable(given.unsupported, allow=given.allow)
        if given.trace or given.expect:
            path = given.trace and (given.trace if rank is None else f"{given.trace}.{rank}")
            expect = given.expect and _stored(given.expect, rank, given.every)
            blocks.enter_context(rt.trace(path, every=given.every, expect=expect))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not given.expect:
        atexit.register(blocks.pop_all().close)  # the script's threads may outlast its last line
    with blocks:
        _run(program, given.is_module)


def _stored(path: str, rank: str | None, every: str) -> str:
    """Return this rank's stored trace. One of steps is the same on every rank."""
    own = [] if rank is None else [f"{path}.{rank}"]
    return next(filter(os.path.exists, [*own, path, *[f"{path}.0"] * (every == "step")]), path)


def _run(program: list[str], is_module: bool) -> None:
    sys.argv[:] = program
    try:
        if is_module:
            runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(program[0]))]
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as end:  # after a good one, the trace still has its say
        if end.code:
            raise
