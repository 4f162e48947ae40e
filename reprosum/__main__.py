"""python -m reprosum demo"""

import argparse

from reprosum import _demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m reprosum")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="scatter a million messages in several orders, and compare")
    parser.parse_args()
    _demo.run()


if __name__ == "__main__":
    main()
