"""The pages in real Chromium, on the real HTTP server. Each test plays the engine's part."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import BlockProgress, Failed, Timings, Tokens
from clover_serve.util.errors import RequestError
from tests.support.browser import PHONE, chromium, say
from tests.support.images import RULES, in_base64, noise, picture, saved, seeing_model
from tests.support.scripted_engine import STOP, TOKENIZER, scripted_server

TIMINGS = Timings(10, 5.0, 12, 100.0, 4, 9, 8, cache_n=30)
RENDER = """async ([text, step]) => {
  const { MarkdownView } = await import("./static/markdown.js");
  const { Source } = await import("./static/source.js");
  const view = new MarkdownView();
  for (let end = step; end < text.length + step; end += step) view.show(new Source(text.slice(0, end)));
  for (const node of view.node.querySelectorAll("figcaption")) node.remove();
  for (const node of view.node.querySelectorAll("*"))
    for (const name of ["title", "target", "rel", "tabindex", ...(node.className ? [] : ["class"])])
      node.removeAttribute(name);
  return view.node.innerHTML;
}"""
OFFER = """([kind, name, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt())], name, { type: "image/png" }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
  document.getElementById("message").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
MARKDOWN = {
    "# A *b*\ntext\n\n---": "<h2>A <em>b</em></h2><p>text</p><hr>",
    "**a `*b*`** ~~c~~ _d_ ***e***": "<p><strong>a <code>*b*</code></strong> <del>c</del> <em>d</em> "
    "<em><strong>e</strong></em></p>",
    r"2*3*4, a * b, snake_case_name, __init__, \*a\*": "<p>2*3*4, a * b, snake_case_name, __init__, *a*</p>",
    "3. a\n   - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "- a\n  ```\n  b\n\n   c\n  ```": "<ul><li><p>a</p><figure><pre><code>b\n\n c</code></pre></figure></li></ul>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "````\n```\n*a*\n````": "<figure><pre><code>```\n*a*</code></pre></figure>",
    "```py\nif '#': 1 # c": '<figure><pre><code><span class="keyword">if</span> <span class="string">\'#\'</span>: '
    '<span class="number">1</span> <span class="comment"># c</span></code></pre></figure>',
    "t\n| a | b |\n|---|--:|\n| 1 | x\\|y |": '<p>t</p><div class="table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody>'
    '<tr><td>1</td><td class="right">x|y</td></tr></tbody></table></div>',
    "[a](https://a.example/x_(y)) https://b.example.": '<p><a href="https://a.example/x_(y)">a</a> '
    '<a href="https://b.example">https://b.example</a>.</p>',
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def running():
    with scripted_server() as endpoint:
        endpoint.engine.info = replace(endpoint.engine.info, modes=("auto", "causal", "diffusion"))
        yield endpoint


@pytest.fixture
def server(running):
    running.engine.reset()
    return running


@pytest.fixture
def visit(browser):
    """Opens pages, and fails the test if one throws, breaks its policy or asks another host for anything."""
    pages, faults = [], []

    def open_page(server, path="/", **options):
        root = server.base_url.removesuffix("/v1")
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
        page.goto(root + path)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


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


def test_a_reply_streams_with_its_thinking_its_drafts_and_its_figures(server, visit):
    page = visit(server)
    job = start(server, page)
    write(job, "Let me see.")
    expect(page.get_by_text("Let me see.")).to_be_visible()
    write(job, "\n</think>\n\nBees **make")
    write(job, " honey**", drafted=True)
    write(job, ".")
    expect(page.locator("strong")).to_have_text("make honey")
    expect(page.locator("article .drafted")).to_have_text(["honey"])
    expect(page.locator("article .drafted")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    figures = ["120.0 tok/s", "3.00 tokens per cycle", "8 of 9 drafts kept", "30 of 40 prompt tokens cached"]
    expect(page.locator(".stats > span")).to_have_text(figures)
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thoughts").press("Enter")
    job.listener(Tokens((STOP,), None, TIMINGS, "stop", (False,)))
    expect(page.get_by_role("status")).to_have_text("Clover has answered.")
    expect(page.get_by_text("Let me see.")).to_be_visible()

    page.reload()
    expect(page.locator("article .drafted")).to_have_text(["honey"])
    assert "Let me see.\n</think>\n\nBees **make honey**.<|im_end|>" in prompt_of(start(server, page, "More"))
    page.get_by_role("button", name="New chat").click()
    assert "Bees" not in prompt_of(start(server, page))


def test_the_settings_reach_the_engine_and_a_diffusion_block_fills_in(server, visit):
    page = visit(server)
    page.get_by_label("Mode").select_option("diffusion")
    page.get_by_label("Think").uncheck()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    job = start(server, page)
    request = job.request
    assert (
        request.sampling.decode,
        request.progress,
        request.thinking_off,
        request.sampling.temperature,
    ) == (
        "diffusion",
        True,
        True,
        0,
    )
    assert "system\nBe brief." in prompt_of(job)
    a, b = (TOKENIZER.encode(letter)[0] for letter in "ab")
    job.listener(BlockProgress((None, b, None)))
    expect(page.locator(".block span")).to_have_text(["", "b", ""])
    job.listener(BlockProgress((a, b, None)))
    expect(page.locator(".block .fresh")).to_have_text(["a"])
    write(job, "abc")
    expect(page.get_by_text("abc")).to_be_visible()
    expect(page.locator(".block")).to_be_hidden()


def test_the_keyboard_alone_sends_and_stops(server, visit):
    server.engine.say("So far", finish=None)
    page = visit(server)
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("So far")).to_be_visible()
    page.keyboard.press("Escape")
    [job] = server.engine.jobs
    assert job.cancelled.wait(60)
    assert "user\na\nb<|im_end|>" in prompt_of(job)
    expect(page.get_by_text("Stopped")).to_be_visible()


def test_a_refusal_or_a_failure_is_shown_and_loses_nothing(server, visit):
    page = visit(server)
    server.engine.refusal = RequestError("prompt is <b>too</b> long")
    say(page, "My essay")
    expect(page.get_by_role("alert")).to_have_text("prompt is <b>too</b> long")
    expect(page.get_by_label("Message")).to_have_value("My essay")
    server.engine.refusal = None
    job = start(server, page)
    write(job, "Half")
    job.listener(Failed("Memory ran out."))
    expect(page.get_by_role("alert")).to_have_text("Memory ran out.")
    expect(page.get_by_text("Half")).to_be_visible()


def test_the_page_asks_for_the_key(visit):
    with scripted_server(api_key="sesame") as server:
        page = visit(server)
        for key, notice in (("wrong", "That key is wrong. Enter the server's API key."), ("sesame", "")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_text(notice)
        say(page, "Hello")
        expect(page.get_by_text("Hi.")).to_be_visible()


def test_what_the_model_writes_never_becomes_html(server, visit):
    markup = "<img src=x onerror=document.title=1><script>document.title=1</script> [a](javascript:void(0))"
    server.engine.say(f"{markup}</think>{markup}\n\n![b](https://site.example/b.png)\n```<i>\n{markup}")
    page = visit(server)
    say(page, markup)
    expect(page.locator("pre")).to_have_text(markup)
    assert page.locator("main").text_content().count(markup) == 4
    assert page.locator("main :is(img, script, i)").count() == 0
    assert page.locator("main a").evaluate_all("links => links.map(a => a.href)") == [
        "https://site.example/b.png"
    ]
    # Should the page ever slip, its policy stops it.
    slip = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
    assert page.evaluate(slip) == "TypeError"


def test_markdown_comes_out_the_same_however_it_is_cut(server, visit):
    page = visit(server)
    for text, html in MARKDOWN.items():
        assert [page.evaluate(RENDER, [text, step]) for step in (len(text), 1)] == [html, html]
    everything = "\n\n".join(MARKDOWN).replace("# c", "# c\n```")
    assert page.evaluate(RENDER, [everything, 1]) == page.evaluate(RENDER, [everything, len(everything)])
    for unit in ("> ", "- x ", "**a ", "[a](", "`"):  # a model that repeats itself
        assert page.evaluate(RENDER, [unit * 5000, 20000])


def test_it_fits_a_phone_and_follows_the_colour_scheme(server, visit):
    server.engine.say(f"</think>{'w' * 90}\n```\n{'c' * 90}\n```\n{'|cell' * 12}\n{'|-' * 12}\nEnd")
    page = visit(server, **PHONE)
    say(page, "w" * 90)
    expect(page.get_by_text("End", exact=True)).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.locator("html, main").evaluate_all("all => all.map(node => node.scrollWidth)") == [360, 360]
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_reference_shows_every_operation_and_its_fields(server, visit):
    paths = server.http.get("/openapi.json").json()["paths"]
    page = visit(server, "/docs")
    expect(page.locator("main > details > summary > code")).to_have_text([p for p in paths for _ in paths[p]])
    for summary in page.locator("main > details > summary").all():
        summary.click()
    chat = page.locator("main > details", has=page.locator("summary", has_text="/v1/chat/completions"))
    expect(chat.get_by_role("row").filter(has_text="top_logprobs").first).to_contain_text("at most 20")


def offer(page, kind, raw, name="shot.png"):
    page.evaluate(OFFER, [kind, name, in_base64(raw)])


def test_images_are_pasted_dropped_and_picked(server, visit, monkeypatch):
    page = visit(server)
    expect(page.get_by_label("Mode")).not_to_be_empty()
    offer(page, "paste", saved(noise(32, 32)))
    expect(page.get_by_role("alert")).to_have_text("This model reads text only.")
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()

    template = ChatTemplate.load(seeing_model(), Tokenizer.load(seeing_model()))
    monkeypatch.setattr(server.manager, "loaded", replace(server.manager.loaded, template=template))
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, images=RULES))
    page.reload()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": saved(noise(32, 32))})
    offer(page, "paste", saved(noise(64, 96)))
    offer(page, "drop", saved(noise(400, 1600)))  # large enough for the page to scale it
    offer(page, "drop", b"text", "<b>.txt")
    expect(page.get_by_role("alert")).to_contain_text("<b>.txt cannot be read")
    page.get_by_role("button", name="Remove image 1").click()
    job = start(server, page, "")
    pasted, dropped = (span.image for span in job.request.images)
    assert (pasted, dropped.rows, dropped.columns) == (picture(2, 3), 4, 16)
    expect(page.locator("#attached img")).to_have_count(0)

    job.listener(Tokens((*TOKENIZER.encode("</think>Hi"), STOP), None, TIMINGS, "stop"))
    expect(page.get_by_role("status")).to_have_text("Clover has answered.")
    page.reload()
    expect(page.locator("article img")).to_have_count(2)
    assert start(server, page).request.images == job.request.images
