"""`python -m clover_serve` is the `clover-serve` command."""

import sys

from clover_serve.cli import main

sys.exit(main())
