"""`python -m collectives`, which is the `collectives` command."""

import sys

from collectives.cli import main

if __name__ == "__main__":
    sys.exit(main())
