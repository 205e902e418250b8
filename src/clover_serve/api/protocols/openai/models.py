"""GET /v1/models."""

from clover_serve.api.protocols.cards import ModelCard, model_card, model_cards
from clover_serve.chat.conversation import JsonObject
from clover_serve.frontend.manager import ModelManager


def listing(manager: ModelManager) -> JsonObject:
    return {"object": "list", "data": [_model_json(card) for card in model_cards(manager)]}


def described(manager: ModelManager, name: str) -> JsonObject:
    return _model_json(model_card(manager, name))


def _model_json(card: ModelCard) -> JsonObject:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "clover-serve",
        "context_length": card.context,
        "max_model_len": card.context,
    }
