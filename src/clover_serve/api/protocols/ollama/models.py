"""GET /api/tags, /api/ps and /api/version, and POST /api/show: what editors read before they chat."""

import hashlib
import sys
import time
from datetime import UTC, datetime

from pydantic import Field

from clover_serve.api.protocols.cards import ModelCard, model_card, model_cards
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.infill import MIDDLE, PREFIX, SUFFIX, can_infill
from clover_serve.chat.tokenizer import THINK
from clover_serve.frontend.inputs.fields import BodyObject
from clover_serve.frontend.manager import ModelManager

API_VERSION = "0.13.0"
"""A release of Ollama whose features are served. VS Code wants 0.6.4 or more, and Open WebUI only integers."""

_FOR_EVER = 100 * 365 * 86400  # seconds
# Continue completes code only if the template has `.Suffix`. This is the prompt that a suffix makes.
_INFILL_TEMPLATE = (
    f"{{{{ if .Suffix }}}}{PREFIX}{{{{ .Prompt }}}}{SUFFIX}{{{{ .Suffix }}}}{MIDDLE}{{{{ else }}}}"
)


class ShowBody(BodyObject):
    """The model to describe."""

    model: str = Field(default="", description="Any name, unless the server switches models.")
    name: str = Field(default="", description="An older name for model.")


def tags(manager: ModelManager) -> JsonObject:
    return {"models": [_listed(card) for card in model_cards(manager)]}


def running(manager: ModelManager) -> JsonObject:
    card = model_cards(manager)[0]
    if manager.state != "ready":
        return {"models": []}
    on_gpu = card.size if sys.platform == "darwin" else 0
    expires = _date(time.time() + min(manager.idle_left, _FOR_EVER))
    return {
        "models": [
            _listed(card) | {"expires_at": expires, "size_vram": on_gpu, "context_length": card.context}
        ]
    }


def show(manager: ModelManager, body: JsonObject) -> JsonObject:
    fields = ShowBody.model_validate(body)
    card = model_card(manager, fields.model or fields.name)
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
    if (loaded := card.loaded) is None:  # the rest is known only once it has been loaded
        return ["completion", "tools", "thinking"]
    chats = loaded.template is not None
    has = {
        "completion": True,
        "tools": chats,
        "thinking": chats and loaded.tokenizer.control_id(THINK) is not None,
        "vision": loaded.engine.info.images is not None,
        "insert": can_infill(loaded.tokenizer),
    }
    return [name for name, present in has.items() if present]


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
        "parameter_size": "",
        "quantization_level": f"{bits}-bit" if bits else "",
    }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
