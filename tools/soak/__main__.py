"""Usage: python -m tools.soak [CASES [FIRST_SEED]]"""

import sys

from tools.soak.runs import main

if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
