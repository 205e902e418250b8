"""An MLX inference server for Clover-35B-A3B.

The command line and the HTTP routes are the public surface. Of the Python names, only `__version__` is.
"""

__version__ = "0.1.0"
