from dataclasses import replace

import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for longer: Playwright keeps an event loop running in the tests' thread."""
    with chromium() as running:
        yield running


@pytest.fixture
def server(server, monkeypatch):
    monkeypatch.setattr(
        server.engine, "info", replace(server.engine.info, modes=("auto", "causal", "diffusion"))
    )
    return server


@pytest.fixture
def visit(browser):
    """Opens pages, and fails the test if one throws, breaks its policy or asks another host for anything.

    Each has a profile of its own, unless it is opened `beside` another.
    """
    profiles, faults = [], []

    def open_page(server, path="/", beside=None, **options):
        root = server.base_url.removesuffix("/v1")
        profiles.append(beside.context if beside else browser.new_context(**options))
        page = profiles[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda sent: sent.url.removeprefix("blob:").startswith(root) or faults.append(sent.url)
        )
        page.goto(root + path)
        return page

    yield open_page
    for profile in profiles:
        profile.close()
    assert faults == []
