"""`python -m clover_serve` is the `clover-serve` command."""

import sys

from clover_serve.cli import main

if __name__ == "__main__":  # a worker process imports this module too
    sys.exit(main())
