"""The command line: `goptim run | check | bench | info`, or the same after `python -m`."""

import sys

from ._cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
