"""POST /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import base64
import time
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from clover_serve.api.protocols.body import ModelField
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import check_characters
from clover_serve.frontend.embedding import Embedder
from clover_serve.frontend.inputs.base import Many

MAX_TEXTS = 2048


def _listed(sent: Any) -> Any:
    if isinstance(sent, list) and any(isinstance(item, int | list) for item in sent):
        raise ValueError("send text, not token ids. In LangChain, set check_embedding_ctx_length=False")
    return [sent] if isinstance(sent, str) else sent


def _within_length(texts: list[str]) -> list[str]:
    check_characters(sum(map(len, texts)))
    return texts


Texts = Annotated[
    Many[str],
    Field(max_length=MAX_TEXTS, description="A text, or a list of them."),
    AfterValidator(_within_length),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]
Dimensions = Annotated[
    int | None, Field(default=None, ge=1, description="Keep only this many of each vector's numbers.")
]


class EmbeddingsBody(ModelField):
    """OpenAI's request. A text that is too long is refused."""

    input: Texts = Field(min_length=1)
    dimensions: Dimensions
    encoding_format: Literal["float", "base64"] = Field(
        default="float", description="How vectors are written."
    )


class EmbedBody(ModelField):
    """Ollama's request. With no input, it does nothing."""

    input: Texts = Field(default=[])
    dimensions: Dimensions
    truncate: bool = Field(default=True, description="Cut a text that is too long, and do not refuse it.")


class PromptBody(ModelField):
    """Ollama's older request, for one text."""

    prompt: str = Field(description="The text. One that is too long is refused.")


def openai_embeddings(embedder: Embedder, body: EmbeddingsBody) -> JsonObject:
    vectors, tokens = embedder.embed(body.input, truncate=False, dimensions=body.dimensions)
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": vector if body.encoding_format == "base64" else _numbers(vector),
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": embedder.name, "data": data, "usage": usage}


def ollama_embed(embedder: Embedder, body: EmbedBody) -> JsonObject:
    start = time.monotonic_ns()
    vectors, tokens = (
        embedder.embed(body.input, truncate=body.truncate, dimensions=body.dimensions)
        if body.input
        else ([], 0)
    )
    return {
        "model": embedder.name,
        "embeddings": list(map(_numbers, vectors)),
        "prompt_eval_count": tokens,
        "total_duration": time.monotonic_ns() - start,
        "load_duration": 0,
    }


def ollama_embedding(embedder: Embedder, body: PromptBody) -> JsonObject:
    return {"embedding": _numbers(embedder.embed(_within_length([body.prompt]), truncate=False).vectors[0])}


def _numbers(vector: str) -> Any:
    return np.frombuffer(base64.b64decode(vector), "<f4").tolist()
