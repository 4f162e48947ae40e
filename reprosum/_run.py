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

    try:
        if not given.plain:
            rt.enable(given.unsupported, allow=given.allow)
        if given.trace:
            rank, blocks = os.environ.get("RANK"), contextlib.ExitStack()
            blocks.enter_context(rt.trace(given.trace if rank is None else f"{given.trace}.{rank}"))
            atexit.register(blocks.close)  # the script's threads may outlast its last line
    except (OSError, ValueError) as error:
        parser.error(str(error))
    sys.argv[:] = program
    if given.is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(program[0]))]
        runpy.run_path(program[0], run_name="__main__")
