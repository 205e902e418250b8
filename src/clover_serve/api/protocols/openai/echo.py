"""The fields of its request that a Response repeats, with the defaults that its specifications require."""

from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.core import SamplingParams

ECHOED: JsonObject = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "store": True,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_DEFAULTS_BY_TYPE: dict[str, JsonObject] = {
    "function": {"description": None, "parameters": None, "strict": False},
    "json_schema": {"name": "response", "strict": False},
    "allowed_tools": {"mode": "auto"},
}


def echoed(body: JsonObject, sampling: SamplingParams) -> JsonObject:
    """`body` has been validated. `sampling` is what the engine uses, the model's defaults included."""
    defaults = ECHOED | {name: getattr(sampling, name) for name in _SAMPLING}
    fields = {
        name: default if body.get(name) in (None, "") else body[name] for name, default in defaults.items()
    }
    fields["tools"] = [_completed(tool, "function") for tool in fields["tools"]]
    fields["text"] = fields["text"] | {"format": _completed(fields["text"].get("format") or {}, "text")}
    if fields["reasoning"] is not None:
        fields["reasoning"] = {"effort": None, "summary": None} | fields["reasoning"]
    if isinstance(choice := fields["tool_choice"], dict) and choice.get("type") == "allowed_tools":
        fields["tool_choice"] = _completed(choice, "allowed_tools")
    return fields | {"service_tier": "default"}


def _completed(sent: dict[str, Any], default_type: str) -> JsonObject:
    kind = sent.get("type") or default_type
    return (
        sent
        | {"type": kind}
        | {k: v for k, v in _DEFAULTS_BY_TYPE.get(kind, {}).items() if sent.get(k) is None}
    )
