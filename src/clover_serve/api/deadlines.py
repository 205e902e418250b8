"""Time limits on a client that stops sending or reading, so that it cannot hold a connection or the model for ever."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 20.0
SLOWEST_BYTES_PER_SECOND = 10_000
UNREAD_SECONDS = 300.0


class TimedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, which closes a connection whose request has stalled or only trickles in,
    or whose reply has filled the buffers and lain unread for UNREAD_SECONDS.

    Bytes buy time at the slowest rate, and a client never has more than PATIENCE_SECONDS in hand.
    """

    _timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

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

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        _cancel(self._unread_timer)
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
        _cancel(self._timer)
        self._timer = None


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
