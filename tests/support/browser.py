"""Chromium, kept off the network, and the steps of a chat in it.

As a script, it takes the README's picture of a real reply:

python -m tests.support.browser docs/images/chat.png demo "Sort: pear, fig, apple" "Who are you?"
"""

import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from clover_serve.core import Timings, Tokens
from tests.support.images import in_base64
from tests.support.programs import program
from tests.support.scripted_engine import STOP, TOKENIZER
from tests.support.serving import serve

QUIET = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
TIMINGS = Timings(10, 5.0, 13, 100.0, 4, 9, 8, cache_n=30, first_n=1)
OFFER = """([kind, name, type, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt())], name, { type }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
  document.getElementById("message").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = program("chromium", "google-chrome", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu"])


def say(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def start(server, page, text="Hello"):
    """Send a message that the engine leaves open, and return its job."""
    server.engine.say("", finish=None)
    with page.expect_response("**/chat/completions"):
        say(page, text)
    return server.engine.jobs[-1]


def write(job, text, drafted=False):
    ids = tuple(TOKENIZER.encode(text))
    job.listener(Tokens(ids, None, TIMINGS, drafted=(drafted,) * len(ids)))


def prompt_of(job):
    return b"".join(map(TOKENIZER.spelling, job.request.prompt)).decode()


def offer(page, kind, raw, name="shot.png", media_type="image/png"):
    page.evaluate(OFFER, [kind, name, media_type, in_base64(raw)])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answered(server, page, text, reply):
    server.engine.say(f"</think>{reply}")
    say(page, text)
    expect(page.locator("article.assistant[aria-busy=false]").last).to_contain_text(reply)


def finish(job, text=""):
    job.listener(Tokens((*TOKENIZER.encode(text), STOP), None, TIMINGS, "stop"))


def take_picture(path, model, *messages):
    """Each message begins a chat, and the last is on show."""
    with serve("--model", model) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1000, "height": 480}, device_scale_factor=2)
        page.goto(str(server.http.base_url))
        expect(page.get_by_label("Mode")).not_to_be_empty()
        for message in messages:
            button(page, "New chat").click()
            expect(page.locator("article")).to_have_count(0)
            say(page, message)
            expect(page.locator(".assistant[aria-busy=false] > .markdown p").first).to_be_visible()
            expect(page.locator(".plain")).to_have_count(0)
        page.screenshot(path=path)


if __name__ == "__main__":
    take_picture(*sys.argv[1:])
