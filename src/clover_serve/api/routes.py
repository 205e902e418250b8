"""The protocols' routes: what handles each, and what the OpenAPI document says of it."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from clover_serve.api.bodies import BodyReader
from clover_serve.api.exchange import Translation, answer, json_response
from clover_serve.api.openapi import BodyHandler, Handler, Route, add_routes, add_unlisted
from clover_serve.api.protocols import embeddings, infill, tokens
from clover_serve.api.protocols.anthropic.body import CountBody, MessagesBody
from clover_serve.api.protocols.anthropic.messages import MessagesTranslation, count_tokens
from clover_serve.api.protocols.ollama import body as ollama_body
from clover_serve.api.protocols.ollama import chat as ollama_chat
from clover_serve.api.protocols.ollama import models as ollama_models
from clover_serve.api.protocols.openai import models as openai_models
from clover_serve.api.protocols.openai.chat import ChatBody, ChatTranslation
from clover_serve.api.protocols.openai.completions import CompletionBody, CompletionTranslation
from clover_serve.api.protocols.openai.items import ResponsesBody
from clover_serve.api.protocols.openai.responses import ResponsesTranslation
from clover_serve.api.protocols.openai.store import ItemsQuery, ResponseStore
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.embedding import Embedder
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel

_QUESTION = "Sort: pear, fig, apple"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_RESPONSE_ID = {"id": ("The `id` that POST /v1/responses gave.", "resp_0123456789abcdef01234567")}

_NO_EMBEDDINGS = "This server has no embedding model; start it with --embedding-model."
_NOT_SERVED = {
    "/api/pull": "No request starts a download; run `clover-serve pull NAME`.",
    "/api/delete": "No request removes a model; run `clover-serve rm NAME`.",
    **dict.fromkeys(
        ("/api/create", "/api/copy", "/api/push", "/api/blobs/{digest}"),
        "No request makes or uploads a model; see `clover-serve import` and `clover-serve convert`.",
    ),
}


def protocol_routes(manager: ModelManager) -> APIRouter:
    router, reader = APIRouter(), BodyReader()
    add_routes(router, "OpenAI", _openai(manager, ResponseStore()), reader, "/v1")
    add_routes(router, "Anthropic", _anthropic(manager), reader)
    add_routes(router, "Ollama", _ollama(manager), reader)
    add_routes(router, "Embeddings", _embeddings(manager), reader, "/v1")
    add_routes(router, "llama.cpp and vLLM", _others(manager), reader)
    for path, why in _NOT_SERVED.items():
        add_unlisted(router, path, _refusing(501, why), "POST", "DELETE", "HEAD")
    return router


def _openai(manager: ModelManager, store: ResponseStore) -> list[Route]:
    return [
        Route(
            "POST",
            "/v1/chat/completions",
            _generating(manager, ChatTranslation),
            "Chat Completions",
            "The assistant's next turn: its reasoning, its answer and its tool calls.",
            ChatBody,
            {"messages": _MESSAGES},
            streams=True,
        ),
        Route(
            "POST",
            "/v1/completions",
            _generating(manager, CompletionTranslation),
            "Completions",
            "Continue raw text or token ids, with no chat template. With `suffix`, fill a gap in a text. "
            "With `echo` and `logprobs`, score the prompt.",
            CompletionBody,
            {
                "prompt": f"<|im_start|>user\n{_QUESTION}<|im_end|>\n<|im_start|>assistant\n<think>\n",
                "max_tokens": 64,
            },
            streams=True,
        ),
        Route(
            "POST",
            "/v1/responses",
            _generating(manager, partial(ResponsesTranslation, store=store)),
            "Responses",
            "The assistant's next turn, as a list of items. Unless `store` is false, the response is kept in "
            "memory, and `previous_response_id` continues it.",
            ResponsesBody,
            {"input": _QUESTION},
            streams=True,
        ),
        Route(
            "GET",
            "/v1/responses/{id}",
            _reading(lambda http: store.response(http.path_params["id"])),
            "Read a stored response",
            "The response as it was sent. Only the most recently used are kept, and none outlives the server.",
            in_path=_RESPONSE_ID,
        ),
        Route(
            "GET",
            "/v1/responses/{id}/input_items",
            _reading(
                lambda http: store.input_items(
                    http.path_params["id"], ItemsQuery.model_validate(dict(http.query_params))
                )
            ),
            "List a stored response's input",
            "All the items that came before its output, those of earlier responses included.",
            in_path=_RESPONSE_ID,
            query=ItemsQuery,
        ),
        Route(
            "DELETE",
            "/v1/responses/{id}",
            _reading(lambda http: store.delete(http.path_params["id"])),
            "Delete a stored response",
            "Forget it. Responses that continued it keep their own copies of its items.",
            in_path=_RESPONSE_ID,
        ),
        Route(
            "GET",
            "/v1/models",
            _reading(lambda _: openai_models.listing(manager)),
            "List the models",
            "The model that is served and, if the server switches models, the others that are stored.",
        ),
        Route(
            "GET",
            "/v1/models/{name:path}",
            _reading(lambda http: openai_models.described(manager, http.path_params["name"])),
            "Describe a model",
            "The model's name and the size of its context.",
            in_path={"name": ("A model's name.", "demo")},
        ),
    ]


def _anthropic(manager: ModelManager) -> list[Route]:
    return [
        Route(
            "POST",
            "/v1/messages",
            _generating(manager, MessagesTranslation),
            "Messages",
            "The assistant's next turn, as blocks of thinking, text and tool use.",
            MessagesBody,
            {"messages": _MESSAGES, "max_tokens": 1024, "thinking": {"type": "enabled"}},
            streams=True,
        ),
        Route(
            "POST",
            "/v1/messages/count_tokens",
            _tokenizing(manager, count_tokens),
            "Count a prompt's tokens",
            "The length of the prompt that /v1/messages would render.",
            CountBody,
            {"messages": _MESSAGES},
        ),
    ]


def _ollama(manager: ModelManager) -> list[Route]:
    return [
        Route(
            "POST",
            "/api/chat",
            _generating(manager, ollama_chat.ChatTranslation),
            "Chat",
            "The assistant's next turn. With no messages, load the model, or unload it if `keep_alive` is 0.",
            ollama_body.ChatBody,
            {"model": "demo", "messages": _MESSAGES, "stream": False},
            streams=True,
        ),
        Route(
            "POST",
            "/api/generate",
            _generating(manager, ollama_chat.GenerateTranslation),
            "Generate",
            "Answer one prompt, continue raw text, or fill a gap. With no prompt, load or unload the model.",
            ollama_body.GenerateBody,
            {"model": "demo", "prompt": _QUESTION, "stream": False},
            streams=True,
        ),
        Route(
            "GET",
            "/api/tags",
            _reading(lambda _: ollama_models.tags(manager)),
            "List the models",
            "The models that a request may name.",
        ),
        Route(
            "GET",
            "/api/ps",
            _reading(lambda _: ollama_models.running(manager)),
            "List the model in memory",
            "The model and when it will be unloaded; or nothing, if it has been.",
        ),
        Route(
            "POST",
            "/api/show",
            _computing(partial(ollama_models.show, manager)),
            "Describe a model",
            "What the model can do, and the size of its context. This does not load it.",
            ollama_models.ShowBody,
            {"model": "demo"},
        ),
        Route(
            "GET",
            "/api/version",
            _reading(lambda _: {"version": ollama_models.API_VERSION}),
            "The version of Ollama's API",
            "Clients check it before they use a feature. /health has this server's own version.",
        ),
    ]


def _embeddings(manager: ModelManager) -> list[Route]:
    turn = asyncio.Lock()  # requests wait here, and not in threads that replies need

    def embedding(compute: Callable[[Embedder, Any], JsonObject]) -> BodyHandler:
        async def handle(body: Any, held: ExitStack) -> Response:
            if manager.embedder is None:
                raise HTTPException(404, _NO_EMBEDDINGS)
            held.close()  # a large prompt must not wait for a batch of texts
            async with turn:
                return await _computing(partial(compute, manager.embedder))(body, held)

        return handle

    about = "Vectors of unit length, from the server's --embedding-model."
    routes: list[tuple[str, Callable[[Embedder, Any], JsonObject], type[BaseModel], str, str]] = [
        ("/v1/embeddings", embeddings.openai_embeddings, embeddings.EmbeddingsBody, "input", "OpenAI's form"),
        ("/api/embed", embeddings.ollama_embed, embeddings.EmbedBody, "input", "Ollama's form"),
        (
            "/api/embeddings",
            embeddings.ollama_embedding,
            embeddings.PromptBody,
            "prompt",
            "Ollama's older form",
        ),
    ]
    return [
        Route(
            "POST",
            path,
            embedding(compute),
            f"Embed texts, in {form}",
            about,
            body,
            {field: "Bees"},
        )
        for path, compute, body, field, form in routes
    ]


def _others(manager: ModelManager) -> list[Route]:
    return [
        Route(
            "POST",
            "/infill",
            _generating(manager, infill.InfillTranslation),
            "Fill in the middle",
            "The text for the gap at an editor's cursor. A model without the tokens for that, such as the demo, "
            "takes no `input_suffix`.",
            infill.InfillBody,
            {"input_prefix": "def add(a, b):\n", "prompt": "    return", "input_suffix": "", "n_predict": 16},
            streams=True,
        ),
        Route(
            "POST",
            "/tokenize",
            _tokenizing(manager, tokens.tokenize),
            "Text or messages to tokens",
            "The tokens of raw text, or of a chat as it would be rendered.",
            tokens.TokenizeBody,
            {"prompt": _QUESTION},
        ),
        Route(
            "POST",
            "/detokenize",
            _tokenizing(manager, tokens.detokenize),
            "Tokens to text",
            "The text of token ids, control tokens included.",
            tokens.DetokenizeBody,
            {"tokens": [300, 301, 302]},
        ),
        Route(
            "GET",
            "/tokenizer_info",
            _reading(lambda http: tokens.tokenizer_info(manager.named(http.query_params.get("model", "")))),
            "The tokenizer's end token",
            "With this, lm-evaluation-harness uses the server's tokenizer, and downloads none.",
        ),
    ]


def _generating(manager: ModelManager, protocol: Callable[[Any], Translation[Any]]) -> BodyHandler:
    return partial(answer, manager=manager, protocol=protocol)


def _tokenizing(manager: ModelManager, compute: Callable[[Any, LoadedModel], JsonObject]) -> BodyHandler:
    """For a request that needs the named model's tokenizer, and not its engine."""
    return _computing(lambda body: compute(body, manager.named(body.model)))


def _computing(compute: Callable[[Any], JsonObject]) -> BodyHandler:
    async def handle(body: Any, _: ExitStack) -> Response:
        return await run_in_threadpool(lambda: json_response(compute(body)))

    return handle


def _reading(read: Callable[[Request], JsonObject]) -> Handler:
    """For a request with no body. `read` may use the disk."""

    async def handle(http: Request) -> Response:
        return await run_in_threadpool(lambda: json_response(read(http)))

    return handle


def _refusing(status: int, why: str) -> Handler:
    async def handle(_: Request) -> Response:
        raise HTTPException(status, why)

    return handle
