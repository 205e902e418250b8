#!/usr/bin/env python3
"""Convert Clover's or Qwen3.6's bf16 checkpoint to an MLX pack. The same as `clover-serve convert`.

python tools/convert_clover.py Diffuspace/Clover-35B-A3B-Preview OUT
"""

import sys

try:
    from clover_serve.cli import main
except ModuleNotFoundError:
    sys.exit("clover-serve is not installed for this Python. Run `pip install .` in the repository first.")

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
