"""python -m reprosum demo | selftest"""

import argparse
import sys

from reprosum import _demo, _selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m reprosum")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="scatter a million messages in several orders, and compare")
    commands.add_parser("selftest", help="check that this machine gives the stored bits")
    if parser.parse_args().command == "selftest":
        return _selftest.main()
    _demo.run()
    return 0


if __name__ == "__main__":
    sys.exit(main())
