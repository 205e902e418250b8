"""GET /api/tags, /api/ps and /api/version, and POST /api/show: what editors read before they chat."""

import hashlib
import sys
import time
from datetime import UTC, datetime

from pydantic import Field

from clover_serve.api.protocols.body import ModelField
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.infill import MIDDLE, PREFIX, SUFFIX
from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.manager import ModelManager

API_VERSION = "0.13.0"
"""A release of Ollama whose features are served. VS Code wants 0.6.4 or more, and Open WebUI only integers."""

_FOR_EVER = 100 * 365 * 86400  # seconds
# Continue completes code only if the template has `.Suffix`. This is the prompt that a suffix makes.
_INFILL_TEMPLATE = (
    f"{{{{ if .Suffix }}}}{PREFIX}{{{{ .Prompt }}}}{SUFFIX}{{{{ .Suffix }}}}{MIDDLE}{{{{ else }}}}"
)


class ShowBody(ModelField):
    """The model to describe."""

    name: str = Field(default="", description="An older name for model.")


def tags(manager: ModelManager) -> JsonObject:
    return {"models": [_listed(card) for card in manager.cards()]}


def running(manager: ModelManager) -> JsonObject:
    card = manager.card("")
    if manager.state != "ready":
        return {"models": []}
    on_gpu = card.size if sys.platform == "darwin" else 0
    expires = _date(time.time() + min(manager.idle_left, _FOR_EVER))
    return {
        "models": [
            _listed(card) | {"expires_at": expires, "size_vram": on_gpu, "context_length": card.context}
        ]
    }


def show(manager: ModelManager, body: ShowBody) -> JsonObject:
    card = manager.card(body.model or body.name)
    details, capabilities = _details(card), _capabilities(card)
    family = details["family"]
    return {
        "modified_at": _date(card.created),
        "details": details,
        "template": f"{_INFILL_TEMPLATE}{{{{ .Prompt }}}}{{{{ end }}}}"
        if "insert" in capabilities
        else "{{ .Prompt }}",
        "parameters": f"num_ctx {card.context}",
        "model_info": {
            "general.architecture": family,
            "general.basename": card.name,
            f"{family}.context_length": card.context,
        },
        "capabilities": capabilities,
    }


def _capabilities(card: ModelCard) -> list[str]:
    has = {"tools": card.chats, "thinking": card.thinks, "vision": card.reads_images, "insert": card.infills}
    return ["completion", *(name for name, present in has.items() if present)]


def _listed(card: ModelCard) -> JsonObject:
    name = card.name if ":" in card.name else f"{card.name}:latest"  # Open WebUI finds no name without a tag
    size = card.size
    return {
        "name": name,
        "model": name,
        "modified_at": _date(card.created),
        "size": size,
        "digest": hashlib.sha256(ascii((name, size)).encode()).hexdigest(),  # an identifier, and no checksum
        "details": _details(card),
        "capabilities": _capabilities(card),
    }


def _details(card: ModelCard) -> JsonObject:
    config = card.config
    family = str(config.get("model_type", "clover")).removesuffix("_text")
    quantization = config.get("quantization")
    bits = quantization.get("bits") if isinstance(quantization, dict) else None
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": _round_count(card.parameters),
        "context_length": card.context,
        "quantization_level": f"{bits}-bit" if bits else "",
    }


def _round_count(count: int) -> str:
    if not count:
        return ""
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
