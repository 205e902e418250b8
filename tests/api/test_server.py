"""The HTTP server's own limits, and its end."""

import resource
import socket
import threading

import pytest
from fastapi import FastAPI, Request

from clover_serve.api import server
from clover_serve.api.address import listen
from clover_serve.engine.engine import MAX_QUEUED
from clover_serve.engine.scheduler import MAX_RUNNING
from clover_serve.util.errors import CloverError


def test_a_macs_limit_on_open_files_is_raised_above_the_queues_length():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with listen("127.0.0.1", 0, allow_remote=False) as port:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
            with server.HttpServer(FastAPI(), port):
                assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * (MAX_RUNNING + MAX_QUEUED)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_stopping_beside_a_stalled_client_logs_no_traceback(monkeypatch, caplog):
    monkeypatch.setattr(server, "_GRACE_SECONDS", 0.01)
    app, reading = FastAPI(), threading.Event()

    @app.post("/")
    async def read(http: Request):
        reading.set()
        await http.body()

    with (
        listen("127.0.0.1", 0, allow_remote=False) as port,
        socket.create_connection(port.getsockname()) as client,
        server.HttpServer(app, port),
    ):
        client.sendall(b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n")
        assert reading.wait(30)
    assert "Cancel 1 running task" in caplog.text
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_port_that_answers_is_refused_even_where_it_could_be_bound(monkeypatch, host):
    with listen("127.0.0.1", 0, allow_remote=False) as first:
        monkeypatch.setattr(socket.socket, "bind", lambda *_: None)  # as on macOS
        with pytest.raises(CloverError, match="is in use"):
            listen(host, first.getsockname()[1], allow_remote=True)
