"""Chromium, kept off the network. As a script, it takes the README's picture of a real reply:

python -m tests.support.browser docs/images/chat.png "Who are you?" --model demo
"""

import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.serving import serve

QUIET = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = program("chromium", "google-chrome", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def take_picture(path, message, *flags):
    with serve(*flags) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 860, "height": 480}, device_scale_factor=2)
        page.goto(str(server.http.base_url))
        expect(page.get_by_label("Mode")).not_to_be_empty()
        say(page, message)
        expect(page.get_by_role("status")).to_have_text("Clover has answered.")
        page.screenshot(path=path)


if __name__ == "__main__":
    take_picture(*sys.argv[1:])
