"""POST /tokenize and /detokenize, under the field names of both vLLM and llama.cpp."""

from pydantic import BaseModel, Field

from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.inputs.fields import BodyObject, Many, Turns
from clover_serve.frontend.inputs.messages import History, SentMessage
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import RequestError
from clover_serve.weights.special_tokens import END_OF_TURN, special_tokens


class TokenizeBody(History):
    """What to tokenize. Give one of prompt, content and messages."""

    prompt: str | None = Field(
        default=None, description="Raw text, in which control strings are control tokens."
    )
    content: str | None = Field(default=None, description="Another name for prompt.")
    messages: Turns[SentMessage] = Field(default=[], description="Rendered as /v1/chat/completions would.")


class DetokenizeBody(BodyObject):
    """The tokens to spell."""

    tokens: Many[int] = Field(description="Token ids.")


class Tokenized(BaseModel):
    """The tokens, and how many the context holds."""

    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(BaseModel):
    """The text, under the names of vLLM and llama.cpp."""

    prompt: str
    content: str


class TokenizerInfo(BaseModel):
    """The special tokens that an evaluation harness asks for."""

    eos_token: str
    bos_token: str | None


def tokenizer_info(loaded: LoadedModel) -> JsonObject:
    named = special_tokens(loaded.folder) if loaded.folder else {}
    return {"eos_token": named.get("eos_token", END_OF_TURN), "bos_token": named.get("bos_token")}


def tokenize(body: JsonObject, loaded: LoadedModel) -> JsonObject:
    fields = TokenizeBody.model_validate(body)
    texts = [text for text in (fields.prompt, fields.content) if text is not None]
    if len(texts) + bool(fields.messages) != 1:
        raise RequestError("Give exactly one of prompt, content and messages.", param="prompt")
    tokens = loaded.encode(texts[0]) if texts else loaded.render(fields.as_conversation()).tokens
    return {"tokens": tokens, "count": len(tokens), "max_model_len": loaded.engine.info.context}


def detokenize(body: JsonObject, loaded: LoadedModel) -> JsonObject:
    tokens = DetokenizeBody.model_validate(body).tokens
    loaded.check_ids(tokens, "tokens")
    text = loaded.tokenizer.decode(tokens)
    return {"prompt": text, "content": text}
