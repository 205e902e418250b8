"""The small model's tokenizer, with six of its tokens renamed to those that fill in the middle."""

import tokenizers

from clover_serve.chat.infill import ENDS
from clover_serve.chat.tokenizer import Tokenizer
from tests.support.paths import CLOVER_MINI


def _renamed():
    text = (CLOVER_MINI / "hf" / "tokenizer.json").read_text()
    tags = [f"<{slash}{name}>" for name in ("tool_call", "tool_response", "think") for slash in ("", "/")]
    for old, new in zip(tags, ENDS, strict=True):
        text = text.replace(old, new)
    return Tokenizer(tokenizers.Tokenizer.from_str(text))


INFILL_TOKENIZER = _renamed()
