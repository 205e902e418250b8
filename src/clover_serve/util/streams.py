"""Standard streams that are piped to another program."""

import os
from typing import TextIO


def discard_output(stream: TextIO) -> None:
    """Send a stream nowhere, once its reader has gone, as `head` does. Otherwise the flush at exit fails too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
