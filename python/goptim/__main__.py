"""The command line: `python -m goptim info | check | bench | run`."""

import sys

from ._cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
