"""Imports llama.cpp's GGUF files as packs, which the ordinary loader then reads.

`header` opens a file. `settings` and `vocabulary` turn its metadata into the pack's small files, and `names`
says which stored rows make each of the Hub's tensors. `forms` decides how each is kept, `blocks` unpacks the
codes, and `importing` puts these together.
"""

from .forms import Choice
from .importing import Import, import_once

__all__ = ["Choice", "Import", "import_once"]
