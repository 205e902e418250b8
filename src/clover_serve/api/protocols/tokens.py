"""POST /tokenize and /detokenize, under the field names of both vLLM and llama.cpp."""

from typing import Annotated, Any

from pydantic import Field

from clover_serve.api.protocols.body import ModelField
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.tokenizer import TURN
from clover_serve.frontend.inputs.base import Many, Turns, Unbuilt
from clover_serve.frontend.inputs.messages import ChatFields, SentMessage
from clover_serve.frontend.model import LoadedModel
from clover_serve.util.errors import RequestError
from clover_serve.weights.special_tokens import END_OF_TURN, special_tokens


class TokenizeBody(ModelField, ChatFields):
    """What to tokenize. Give one of prompt, content and messages."""

    prompt: str | None = Field(
        default=None, description="Raw text, in which control strings are control tokens."
    )
    content: str | None = Field(default=None, description="Another name for prompt.")
    with_pieces: Annotated[Any, Unbuilt(False)] = None
    parse_special: Annotated[Any, Unbuilt(True)] = None
    messages: Turns[SentMessage] = Field(default=[], description="Rendered as /v1/chat/completions would.")


class DetokenizeBody(ModelField):
    """The tokens to spell."""

    tokens: Many[int] = Field(description="Token ids.")


def tokenizer_info(loaded: LoadedModel) -> JsonObject:
    named = special_tokens(loaded.folder) if loaded.folder else {}
    return {"eos_token": named.get("eos_token", END_OF_TURN), "bos_token": named.get("bos_token")}


def tokenize(fields: TokenizeBody, loaded: LoadedModel) -> JsonObject:
    texts = [text for text in (fields.prompt, fields.content) if text is not None]
    if len(texts) + bool(fields.messages) != 1:
        raise RequestError("Give exactly one of prompt, content and messages.", param="prompt")
    tokens = loaded.encode(texts[0]) if texts else loaded.render(fields.as_conversation()).tokens
    if fields.messages and fields.add_generation_prompt is False and not fields.continue_final_message:
        opening = loaded.tokenizer.control_id(TURN)
        tokens = tokens[: max((at for at, token in enumerate(tokens) if token == opening), default=None)]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": loaded.engine.info.context}


def detokenize(fields: DetokenizeBody, loaded: LoadedModel) -> JsonObject:
    loaded.check_ids(fields.tokens, "tokens")
    text = loaded.tokenizer.decode(fields.tokens)
    return {"prompt": text, "content": text}
