"""A least-recently-used cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LRUCache(Generic[Value]):
    """A thread-safe cache whose sizes add up to `limit` at most. The least recently used values go first."""

    def __init__(self, limit: int, size_of: Callable[[Value], int] = attrgetter("nbytes")) -> None:
        self.limit, self.size, self._size_of = limit, 0, size_of
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            if key in self._values:
                self.size -= self._size_of(self._values.pop(key))
            self._values[key] = value
            self.size += self._size_of(value)
        self.shrink(self.limit)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._values:
                self.size -= self._size_of(self._values.pop(key))

    def shrink(self, limit: int) -> None:
        with self._lock:
            while self.size > limit:
                self.size -= self._size_of(self._values.popitem(last=False)[1])
