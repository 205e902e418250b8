"""Requests to the test's own server, with the headers that a browser would add."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.api import address
from clover_serve.cli.parsing import build_parser
from tests.support.paths import CLOVER_MINI
from tests.support.scripted_engine import HELLO, scripted_server
from tests.support.serving import serve

CHAT, SITE = "/v1/chat/completions", "https://site.example"


@pytest.fixture(scope="module")
def server():
    with scripted_server() as endpoint:
        yield endpoint


def ask(server, **headers):
    return server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=headers)


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST.:80", "app.localhost:1", "[::1]:8080", "192.0.2.7", "host.docker.internal"],
)
def test_addresses_and_local_names_are_answered(server, host):
    assert ask(server, host=host).status_code == 200


@pytest.mark.parametrize(
    "host", ["site.example", "localhost.example", "notlocalhost", "127.0.0.1.example", "a@localhost", "[::1"]
)
def test_a_rebound_name_is_refused_on_every_route(server, host):
    before = len(server.engine.jobs)
    refusal = ask(server, host=host, origin=f"http://{host}")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "host_not_allowed")
    assert len(server.engine.jobs) == before
    for path in ("/", "/health", "/metrics", "/openapi.json"):
        assert server.http.get(path, headers={"host": host}).status_code == 403


@pytest.mark.parametrize("origin", [SITE, "null", "", "http://127.0.0.1:1", "http://localhost"])
def test_a_page_of_another_origin_starts_no_work(server, origin):
    before = len(server.engine.jobs)
    refusal = ask(server, origin=origin, **{"content-type": "text/plain"})  # which needs no preflight
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert "access-control-allow-origin" not in refusal.headers
    assert len(server.engine.jobs) == before


def test_the_servers_own_page_is_answered(server):
    assert ask(server, origin=server.base_url.removesuffix("/v1")).status_code == 200


@given(header=st.sampled_from(["host", "origin"]), value=st.text("[]:.@/%01ae\xe9", min_size=1, max_size=12))
def test_no_header_breaks_the_guard(server, header, value):
    assert server.http.get("/health", headers={header: value.encode("latin-1")}).status_code in (200, 403)


def test_listed_names_and_origins_are_let_in_but_still_need_the_key():
    flags = ("--allow-host", "Mac.example", "--allow-origin", "https://Site.example:443/", "--api-key", "k")
    with serve(
        "--model", CLOVER_MINI / "hf", "--kernels", "reference", "--decode", "causal", *flags
    ) as server:
        wish = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = server.http.options(CHAT, headers={"origin": SITE, **wish})
        assert preflight.headers["access-control-allow-headers"] == "authorization"
        key = {"x-api-key": "k"}
        for response, status in (
            (preflight, 200),
            (ask(server, origin=SITE), 401),
            (ask(server, origin=SITE, **key), 200),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, SITE)
        assert ask(server, origin=f"{SITE}.test", **key).status_code == 403
        assert ask(server, host="mac.example:8080", **key).status_code == 200
        assert ask(server, host="other.example", **key).status_code == 403
        assert [server.http.get("/metrics", headers=h).status_code for h in ({}, key)] == [401, 200]
        assert server.http.get("/health").json()["decode"] == "causal"


@pytest.mark.parametrize(("bound", "named"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_the_machines_name_counts_only_beyond_loopback(monkeypatch, bound, named):
    class Listener:
        def getsockname(self):
            return bound, 8080

    monkeypatch.setattr(address.socket, "gethostname", lambda: "mac.lan")
    assert ("mac.local" in address.own_names(bound, Listener())) == named


@pytest.mark.parametrize(
    "flag",
    [
        "--allow-origin=*",
        "--allow-origin=null",
        "--allow-origin=site.example",
        f"--allow-origin={SITE}/app",
        "--allow-host=*",
        "--allow-host=mac:80",
        "--api-key=open sesame",
        "--api-key=s\xe9same",
    ],
)
def test_a_value_that_could_never_match_is_refused(capsys, flag):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "--model", "m", flag])
    complaint = capsys.readouterr().err.splitlines()[-1]
    assert flag.partition("=")[0] in complaint
    assert "same" not in complaint  # a key is never echoed
