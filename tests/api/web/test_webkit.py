"""The pages' main paths in WebKit, Safari's engine, through WebKitGTK's WebDriver on a virtual screen."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import httpx2
import pytest

from tests.support.browser import OFFER, finish, prompt_of, write
from tests.support.images import RULES, in_base64, noise, saved
from tests.support.programs import program
from tests.support.serving import free_port, wait_for

ENTER, ESCAPE = "\ue007", "\ue00c"


class WebKit:
    """A WebDriver session. Whatever it is asked to find, it waits for."""

    def __init__(self, http):
        self._http = http
        self._session = (
            http.post("/session", json={"capabilities": {}}).raise_for_status().json()["value"]["sessionId"]
        )
        self.call("timeouts", implicit=60_000)

    def call(self, command, **body):
        reply = self._http.post(f"/session/{self._session}/{command}", json=body)
        assert reply.is_success, reply.text
        return reply.json()["value"]

    def run(self, script):
        return self.call("execute/sync", script=f"return {script}", args=[])

    def shows(self, selector, *texts):
        script = f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)"
        with suppress(TimeoutError):
            wait_for(lambda: self.run(script) == list(texts))
        assert self.run(script) == list(texts)

    def _find(self, using, value):
        [found] = self.call("element", using=using, value=value).values()
        return f"element/{found}"

    def type(self, selector, text):
        self.call(f"{self._find('css selector', selector)}/value", text=text)

    def press(self, name):
        self.call(
            self._find(
                "xpath", f"//button[not(ancestor-or-self::*[@hidden])][.={name!r} or @aria-label={name!r}]"
            )
            + "/click"
        )


@pytest.fixture
def webkit():
    driver, port = program("WebKitWebDriver"), free_port()
    command = [program("xvfb-run"), "--auto-servernum", driver, f"--port={port}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = os.environ | {"WEBKIT_DISABLE_COMPOSITING_MODE": "1", "no_proxy": "127.0.0.1"}

    def listening():
        with suppress(httpx2.ConnectError):
            return http.get("/status").is_success

    with (
        subprocess.Popen(command, env=env, start_new_session=True, **quiet) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http,
    ):
        try:
            wait_for(listening)
            yield WebKit(http)
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def test_a_chat_streams_is_kept_and_has_versions_and_the_activity_page_shows_it(server, webkit, monkeypatch):
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, images=RULES))
    root = server.base_url.removesuffix("/v1")
    server.engine.say("", finish=None)
    webkit.call("url", url=root)
    webkit.shows("#mode option", "auto", "causal", "diffusion")
    webkit.run(f"({OFFER})(['drop', 'bill.txt', 'text/plain', '{in_base64(b'Total: 4711')}'])")
    webkit.type("#message", f"Hello{ENTER}")
    [job] = wait_for(lambda: server.engine.jobs)
    assert "Total: 4711" in prompt_of(job)
    write(job, "Hm.</think>**Bold** <i>\n\n```py\n")
    write(job, "pass", drafted=True)
    webkit.shows("strong, .keyword .drafted, main i", "Bold", "pass")
    finish(job)
    webkit.shows("#send", "Send")

    server.engine.say("</think>Word", finish=None)
    webkit.press("Regenerate")
    webkit.shows(".assistant > .markdown", "Word")
    webkit.type("#message", ESCAPE)
    assert server.engine.jobs[-1].cancelled.wait(60)
    webkit.run(f"({OFFER})(['drop', 'shot.png', 'image/png', '{in_base64(saved(noise(32, 32)))}'])")
    draft = "import('./static/store.js').then((store) => store.readDraft(location.hash.slice(1), 'files'))"
    wait_for(lambda: webkit.run(draft))
    webkit.call("refresh")
    webkit.shows("#list a, .user .file, .assistant > .markdown", "Hello", "bill.txt", "Word")
    webkit.press("Remove shot.png")
    webkit.press("Previous version")
    webkit.shows("strong", "Bold")

    server.engine.say("</think>Again")
    webkit.press("Edit message")
    webkit.type(".editing textarea", f" there{ENTER}")
    webkit.shows(".user, .assistant > .markdown", "bill.txtHello there", "Again")

    webkit.call("url", url=f"{root}/activity")
    webkit.shows("#rows tr:nth-child(-n+3) td:nth-child(3)", "done", "cancelled", "done")
