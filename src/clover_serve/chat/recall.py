"""Remembers each conversation's tools, for the request that asks for its summary.

Codex sends that request with the whole history and no tools. Tools come first in the prompt, so without them
the conversation's longest prompt would miss the cache from its first token.
"""

import threading
from dataclasses import dataclass

from cachetools import LRUCache

from clover_serve.chat.conversation import Conversation, Tool

MAX_CONVERSATIONS = 32


@dataclass(frozen=True)
class _Seen:
    """A conversation's tools, and the history that they came with."""

    tools: tuple[Tool, ...]
    length: int  # of the history, in messages
    fingerprint: int


class ToolRecall:
    """The tools of the latest conversations, by their clients' keys."""

    def __init__(self) -> None:
        self._seen: LRUCache[int, _Seen] = LRUCache(MAX_CONVERSATIONS)
        self._lock = threading.Lock()

    def remember(self, key: str, conversation: Conversation) -> None:
        length = len(conversation.messages)
        seen = _Seen(conversation.tools, length, _fingerprint(conversation, length))
        with self._lock:
            self._seen[hash(key)] = seen

    def tools(self, key: str, conversation: Conversation) -> tuple[Tool, ...]:
        """The tools last remembered under `key`, if this conversation continues that one."""
        with self._lock:
            seen = self._seen.get(hash(key))
        continues = seen and len(conversation.messages) > seen.length
        return (
            seen.tools
            if seen and continues and _fingerprint(conversation, seen.length) == seen.fingerprint
            else ()
        )


def _fingerprint(conversation: Conversation, length: int) -> int:
    return hash(repr(conversation.messages[:length]))
