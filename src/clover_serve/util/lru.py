"""A cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class LRUCache(Generic[Value]):
    """Values by digest. The least recently used go first. Any thread may call it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._values: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._values

    def get(self, digest: bytes) -> Value | None:
        with self._lock:
            if digest in self._values:
                self._values.move_to_end(digest)
            return self._values.get(digest)

    def put(self, digest: bytes, value: Value) -> None:
        with self._lock:
            if digest not in self._values:
                self._values[digest] = value
                self.nbytes += value.nbytes
        self.shrink(self.limit)

    def shrink(self, limit: int) -> None:
        with self._lock:
            while self.nbytes > limit:
                self.nbytes -= self._values.popitem(last=False)[1].nbytes
