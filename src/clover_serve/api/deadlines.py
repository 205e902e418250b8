"""A time limit on receiving a request, so that one that is half sent cannot hold its connection for ever."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 20.0
SLOWEST_BYTES_PER_SECOND = 10_000


class TimedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, which closes a connection whose request has stalled or only trickles in.

    Bytes buy time at the slowest rate, and a client never has more than PATIENCE_SECONDS in hand. A reply is not timed.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(PATIENCE_SECONDS)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        left = self._timer.when() - self.loop.time() if self._timer else PATIENCE_SECONDS
        self._allow(min(left + len(data) / SLOWEST_BYTES_PER_SECOND, PATIENCE_SECONDS))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._allow(PATIENCE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _allow(self, seconds: float) -> None:
        self._stop_timer()
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._timer = self.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self.transport.is_reading():
            self.transport.close()
        else:  # the server is the one who is slow
            self._allow(PATIENCE_SECONDS)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
