"""GET /v1/models."""

from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.manager import ModelManager


def listing(manager: ModelManager) -> JsonObject:
    return {"object": "list", "data": [_model_json(card) for card in manager.cards()]}


def described(manager: ModelManager, name: str) -> JsonObject:
    return _model_json(manager.card(name))


def _model_json(card: ModelCard) -> JsonObject:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "clover-serve",
        "context_length": card.context,
        "max_model_len": card.context,
    }
