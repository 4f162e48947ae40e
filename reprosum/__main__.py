"""python -m reprosum run | diff | compile | selftest | demo"""

import argparse
import sys

from reprosum import _demo, _precompile, _run, _selftest
from reprosum._traces import diff
from reprosum.cpu.backend import variants


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m reprosum")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script with the torch mode on")
    _run.add_arguments(run)
    compare = commands.add_parser("diff", help="find the first op or step at which two traces part")
    compare.add_argument("traces", metavar="TRACE", nargs=2)
    fill = commands.add_parser("compile", help="fill the CPU's kernel cache ahead of time")
    fill.add_argument("--also", nargs="+", default=[], choices=variants.HALVES, help="dtypes")
    commands.add_parser("selftest", help="check that this machine gives the stored bits")
    commands.add_parser("demo", help="scatter a million messages in several orders, and compare")
    given = parser.parse_args()
    if given.command == "diff":
        return diff.main(*given.traces)
    if given.command == "selftest":
        return _selftest.main()
    if given.command == "run":
        _run.main(run, given)
    elif given.command == "compile":
        _precompile.main(given.also)
    else:
        _demo.run()
    return 0


if __name__ == "__main__":
    sys.exit(main())
