"""The shapes of Ollama's replies, for the OpenAPI document. The tests hold the real replies to them."""

from typing import Any, Literal

from pydantic import BaseModel


class OllamaError(BaseModel):
    error: str


class Done(BaseModel):
    """Durations are in nanoseconds. A request with no prompt gets no counts."""

    model: str
    created_at: str
    done: Literal[True]
    done_reason: Literal["stop", "length", "load", "unload"]
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None
    logprobs: list[dict[str, Any]] | None = None


class OllamaFunction(BaseModel):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaCall(BaseModel):
    id: str
    function: OllamaFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    thinking: str | None = None
    tool_calls: list[OllamaCall] | None = None


class ChatResponse(Done):
    message: AssistantMessage


class GenerateResponse(Done):
    response: str
    thinking: str | None = None


class ModelDetails(BaseModel):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(BaseModel):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: ModelDetails


class RunningModel(ListedModel):
    expires_at: str
    size_vram: int
    context_length: int


class ListResponse(BaseModel):
    models: list[ListedModel]


class ProcessResponse(BaseModel):
    models: list[RunningModel]


class ShowResponse(BaseModel):
    modified_at: str
    details: ModelDetails
    template: str
    parameters: str
    model_info: dict[str, Any]
    capabilities: list[Literal["completion", "tools", "thinking", "vision", "insert"]]


class Version(BaseModel):
    version: str
