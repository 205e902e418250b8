"""The responses that later requests may continue or read back. They are kept in memory, and nowhere else."""

import json
import threading
from typing import Annotated, Any, Literal

from cachetools import LRUCache
from fastapi import HTTPException
from pydantic import BaseModel, Field

from clover_serve.api.exchange import to_json
from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.limits import MAX_BODY_BYTES
from clover_serve.util.errors import RequestError

STORE_BYTES = 64 * 2**20
_OVERHEAD = 256  # bytes of an entry, beside its text

_GONE = "is not stored: it was made with store set to false, the server has restarted, or newer ones took its room"


class ItemsQuery(BaseModel):
    """Which of a response's input items to list."""

    order: Annotated[Literal["asc", "desc"], Field(description="`desc` lists the newest first.")] = "desc"
    limit: Annotated[int, Field(ge=1, le=100, description="The most items to list.")] = 20
    after: Annotated[str, Field(description="List those after the item with this id.")] = ""


class ResponseStore:
    """Responses with their whole histories, and their output items, by id. The least recently used go first.

    Each is kept as JSON text, whose size is known. Any thread may call it.
    """

    def __init__(self, limit: int = STORE_BYTES) -> None:
        self._texts: LRUCache[tuple[str, str], str] = LRUCache(limit, lambda text: len(text) + _OVERHEAD)
        self._lock = threading.Lock()

    def put(self, response: JsonObject, history: str) -> None:
        """`history` is the JSON of all the items before its output. One too large to have been sent is not kept."""
        text = f'{{"history":{history},"response":{to_json(response)}}}'
        if len(text) <= min(MAX_BODY_BYTES, self._texts.maxsize // 2):
            items = {("item", item["id"]): to_json(item) for item in response["output"]}
            with self._lock:
                self._texts.update(items | {("response", response["id"]): text})

    def history(self, previous: str | None, items: list[JsonObject]) -> list[JsonObject]:
        """All the items of a request: those of the response that it continues, and its own, with references filled."""
        earlier = []
        if previous is not None:
            if (entry := self._read("response", previous)) is None:
                message = f"The previous response {_GONE}. Send the whole history in input."
                raise RequestError(message, param="previous_response_id", code="previous_response_not_found")
            earlier = entry["history"] + entry["response"]["output"]
        referenced: dict[str, JsonObject] = {}
        for item in items:
            if item.get("type") == "item_reference" or {key for key in item if item[key] is not None} == {
                "id"
            }:
                id_ = str(item.get("id"))
                if id_ in referenced:  # a short request could otherwise grow without bound
                    raise RequestError("input refers to an item twice; send it whole.", param="input")
                if (found := self._read("item", id_)) is None:
                    raise RequestError(f"An item that input refers to {_GONE}. Send it whole.", param="input")
                item = referenced[id_] = found
            earlier.append(item)
        return earlier

    def response(self, id_: str) -> JsonObject:
        response: JsonObject = self._entry(id_)["response"]
        return response

    def input_items(self, id_: str, query: ItemsQuery) -> JsonObject:
        items = [_listed(item, f"item_{at}") for at, item in enumerate(self._entry(id_)["history"])]
        items = items[::-1] if query.order == "desc" else items
        ids = [item["id"] for item in items]
        if query.after and query.after not in ids:
            raise RequestError("after is not the id of one of this response's items.", param="after")
        rest = items[ids.index(query.after) + 1 :] if query.after else items
        page = rest[: query.limit]
        first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": page != rest}

    def delete(self, id_: str) -> JsonObject:
        items = [("item", item["id"]) for item in self.response(id_)["output"]]
        with self._lock:
            for key in (*items, ("response", id_)):
                self._texts.pop(key, None)
        return {"id": id_, "object": "response", "deleted": True}

    def _entry(self, id_: str) -> Any:
        if (entry := self._read("response", id_)) is None:
            raise HTTPException(404, f"That response {_GONE}.")
        return entry

    def _read(self, kind: str, id_: str) -> Any:
        with self._lock:
            text = self._texts.get((kind, id_))
        return None if text is None else json.loads(text)


def _listed(item: JsonObject, default_id: str) -> JsonObject:
    """An item in its full form, which a request may shorten."""
    item = item | {"id": item.get("id") or default_id, "type": item.get("type") or "message"}
    if item["type"] == "message":
        item["role"] = item.get("role") or "user"
        if isinstance(text := item.get("content"), str):
            item["content"] = [
                {"type": "output_text" if item["role"] == "assistant" else "input_text", "text": text}
            ]
    return item
