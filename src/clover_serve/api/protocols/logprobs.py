"""Log-probabilities as JSON, in the form that Chat Completions, Responses and Ollama share."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import MAX_LOGPROBS, Logprobs

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in

TopLogprobs = Annotated[
    int,
    Field(default=0, ge=0, le=MAX_LOGPROBS, description="Also score this many alternatives to each token."),
]


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def token_label(token: int, tokenizer: Tokenizer, *, as_id: bool = False) -> str:
    """How logprobs name a token. Parts of characters are spelled in hex, so that they stay distinct."""
    spelling = tokenizer.spelling(token)
    if as_id or not spelling:
        return f"token_id:{token}"
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def logprob_entries(
    scored: Iterable[tuple[int, Logprobs]], tokenizer: Tokenizer, *, as_ids: bool = False
) -> list[JsonObject]:
    def described(token: int, logprob: float) -> JsonObject:
        label = token_label(token, tokenizer, as_id=as_ids)
        return {"token": label, "logprob": finite(logprob), "bytes": list(tokenizer.spelling(token))}

    return [
        described(token, entry.chosen) | {"top_logprobs": [described(*pair) for pair in entry.top]}
        for token, entry in scored
    ]
