"""Imports llama.cpp's GGUF files as packs, which the ordinary loader then reads.

`header` opens a file. `settings` and `vocabulary` turn its metadata into the pack's small files, and `names`
says which stored rows make each of the Hub's tensors. `ollama` covers where Ollama's files differ.
`formats` decides how each is kept, `blocks` unpacks the
codes, and `importing` puts these together.
"""

from .formats import ImportChoice
from .importing import Import, import_once

__all__ = ["Import", "ImportChoice", "import_once"]
