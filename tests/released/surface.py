"""Lists the public surface from the outside, as sets of lines. `surface.json` has the release's own lists."""

import contextlib
import inspect
import io
import json
import os
import re
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import clover_serve
from clover_serve.cli import main

MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
CHAT = {"messages": MESSAGES, "max_tokens": 8, "thinking_budget": 2}
TOKENS = {"return_token_ids": True, "stream_options": {"include_usage": True}}
CALLING = {"thinking_budget": 0, "parallel_tool_calls": False, "tool_choice": "required"}
GENERATING = {
    "chat": ("/v1/chat/completions", CHAT | TOKENS | {"logprobs": True, "top_logprobs": 1}),
    "chat call": (
        "/v1/chat/completions",
        CHAT | CALLING | {"max_tokens": 99, "tools": [{"type": "function", "function": FUNCTION}]},
    ),
    "chat progress": ("/v1/chat/completions", CHAT | {"decode": "diffusion", "return_progress": True}),
    "completion": ("/v1/completions", TOKENS | {"prompt": "Hello", "max_tokens": 2, "logprobs": 0}),
    "response": ("/v1/responses", {"input": "Hello", "max_output_tokens": 8, "thinking_budget": 2}),
    "response call": (
        "/v1/responses",
        CALLING | {"input": "Hello", "max_output_tokens": 99, "tools": [{"type": "function", **FUNCTION}]},
    ),
    "message": ("/v1/messages", CHAT | {"thinking": {"type": "enabled", "budget_tokens": 2}}),
    "message call": (
        "/v1/messages",
        {
            "messages": MESSAGES,
            "max_tokens": 99,
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
    ),
}
OTHERS = {
    "count": ("/v1/messages/count_tokens", {"messages": MESSAGES}),
    "tokenize": ("/tokenize", {"prompt": "Hello"}),
    "detokenize": ("/detokenize", {"tokens": [40]}),
    "chat error": ("/v1/chat/completions", CHAT | {"best_of": 2}),
    "message error": ("/v1/messages", {"messages": MESSAGES}),
}
PAGES = ["/", "/docs", "/openapi.json", "/health", "/metrics", "/v1/models", "/v1/models/any"]
JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "[]", type(None): "null"}


def command_line(*verb):
    """From `--help`: each verb, and each flag with whether it takes a value, and with its choices."""
    with (
        mock.patch.dict(os.environ, COLUMNS="500", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        main([*verb, "--help"])
    lines = set()
    for flag, value in re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: (\S+))?", text.getvalue(), re.MULTILINE):
        choices = value.strip("{}").split(",") if value.startswith("{") else []
        forms = ["", "VALUE"] if value.startswith("[") else choices or ["VALUE" if value else ""]
        lines |= {" ".join([*verb, flag, form]).strip() for form in forms}
    for word in re.findall(r"^    (\w[\w-]*)(?:  |$)", text.getvalue(), re.MULTILINE):
        lines |= command_line(*verb, word)
    return lines


def python_names():
    lines = set(clover_serve.__all__)
    for name in (
        "load",
        "Model.generate",
        "Model.stream",
        "Model.close",
        "Model.__enter__",
        "Model.__exit__",
    ):
        owner, _, attribute = name.rpartition(".")
        function = getattr(getattr(clover_serve, owner) if owner else clover_serve, attribute)
        lines.add(name)
        for index, each in enumerate(inspect.signature(function).parameters.values()):
            if each.kind == each.KEYWORD_ONLY:
                lines.add(f"{name}({each.name}=)")
            elif each.kind == each.POSITIONAL_OR_KEYWORD and each.name != "self":
                lines.add(f"{name}({each.name}), argument {index}")
    return lines


def request_fields(http):
    """From the OpenAPI document: each route, and the fields and named values of its body."""
    lines = set()
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            lines.add(route := f"{method.upper()} {path}")
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                lines |= {f"{route} {field}" for field in schema_fields(schema, "")}
    return lines


def schema_fields(schema, path):
    if not isinstance(schema, dict):
        return
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} = {value}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from schema_fields(field, f"{path}.{name}")
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_fields(option, path)
    yield from schema_fields(schema.get("items"), f"{path}[]")


def reply_fields(http):
    """From real replies, whole and streamed: the status, and each field with the type of its value."""
    replies = {f"GET {path}": http.get(path) for path in PAGES}
    replies |= {name: http.post(path, json=body) for name, (path, body) in (GENERATING | OTHERS).items()}
    for name, (path, body) in GENERATING.items():
        replies[f"{name}, streamed"] = http.post(path, json=body | {"stream": True})
    lines = set()
    for name, reply in replies.items():
        kind = reply.headers["content-type"].partition(";")[0]
        lines.add(f"{name}: {reply.status_code} {kind}")
        if kind == "text/event-stream":
            lines |= {
                f"{name}: {line}" for line in re.findall(r"^event: .*|^data: \[DONE]", reply.text, re.M)
            }
            values = [json.loads(data) for data in re.findall(r"^data: ({.*)", reply.text, re.M)]
        else:
            values = [reply.json()] if kind == "application/json" and "openapi" not in name else []
        lines |= {f"{name}: {field}" for value in values for field in json_fields(value, "")}
    return lines


def json_fields(value, path):
    if path.endswith(".logprobs.top_logprobs[]"):  # in Completions, its keys are the tokens' text
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_fields(item, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from json_fields(item, f"{path}[]")
    elif path.endswith((".type", ".object", ".role", ".code", "_reason")) and value:
        yield f"{path} = {value}"
    else:
        yield f"{path} {JSON_TYPES[type(value)]}"


def metric_names(http):
    """Each sample's name with its type, and with each of its labels."""
    http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
    return {
        f"{sample.name} {detail}"
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        for detail in (family.type, *(f"{{{label}}}" for label in sample.labels))
    }
