"""The pages in real Chromium, on the real HTTP server. Each test plays the engine's part."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import BlockProgress, Failed, Timings, Tokens
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.util.errors import RequestError, too_long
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
WATCH_BLOCK = """() => {
  const block = [...document.querySelectorAll(".block")].at(-1);
  window.seen = [];
  new MutationObserver(() => seen.push(block.textContent)).observe(block, { childList: true });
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
    "(https://a.example/x_(y)), ok": '<p>(<a href="https://a.example/x_(y)">https://a.example/x_(y)</a>), ok</p>',
    "$5 or **more** than $6": "<p>$5 or <strong>more</strong> than $6</p>",
    "[a](https://a.example/x_(y)) https://b.example.": '<p><a href="https://a.example/x_(y)">a</a> '
    '<a href="https://b.example">https://b.example</a>.</p>',
}

VERBATIM = [
    r"C:\Users\_x\_y_\*.txt and \\host\$share\[1]\(2)\.git",
    r"\(a^*b^* \{x\}\) and \[\hat{a}_{i} + \hat{b}_{j}\], $\{a\}_i \cdot \{b\}_ j$ 50\%",
    "$$\n- a \\\\\n+ b_{1}\n$$",
    "\\[\n- x\n\\]",
]
MARKDOWN |= {text: f"<p>{text}</p>" for text in VERBATIM}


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
    expect(page.locator(".stats > span:has(b)")).to_have_text(figures)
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
    expect(page.get_by_text("Stopped", exact=True)).to_be_visible()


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
    for unit in (
        "> ",
        "- x ",
        "**a ",
        "[a](",
        "`",
        "$a ",
        "\\(",
        "http://(a).",
    ):  # a model that repeats itself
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


def test_a_first_call_can_be_made_from_the_reference(server, visit):
    paths = server.http.get("/openapi.json").json()["paths"]
    page = visit(server, "/docs")
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
    chat = page.locator(".opblock", has=page.locator("[data-path='/v1/chat/completions']"))
    chat.locator(".opblock-summary-control").click()
    chat.get_by_role("button", name="Try it out").click()
    chat.get_by_role("button", name="Execute").click()
    expect(chat.locator(".live-responses-table")).to_contain_text('"Hi."')
    expect(chat.locator(".curl-command")).to_contain_text('"messages"')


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


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answered(server, page, text, reply):
    server.engine.say(f"</think>{reply}")
    say(page, text)
    expect(page.locator("article.assistant[aria-busy=false]").last).to_contain_text(reply)


def test_each_reply_names_its_mode_and_diffusion_can_be_replayed(server, visit):
    page = visit(server)
    page.get_by_label("Mode").select_option("causal")
    answered(server, page, "One", "First")
    page.get_by_label("Mode").select_option("diffusion")
    job = start(server, page)
    a, b = (TOKENIZER.encode(letter)[0] for letter in "ab")
    for block in ((None, None), (None, b), (a, b)):  # all within one frame
        job.listener(BlockProgress(block))
    job.listener(Tokens((a, b, STOP), None, TIMINGS, "stop"))
    expect(page.get_by_text("pass 3 of 3")).to_be_visible()

    page.reload()
    expect(page.locator(".mode")).to_have_text(["causal", "diffusion"])
    page.evaluate(WATCH_BLOCK)
    button(page, "Replay").click()
    page.wait_for_function("() => seen.length === 3")
    assert page.evaluate("seen") == ["", "b", "ab"]
    page.get_by_label("Pass").last.fill("1")
    expect(page.locator(".block span")).to_have_text(["", "b"])


def test_the_page_follows_the_server_and_a_failed_reply_is_retried(visit):
    with scripted_server() as server:
        page, port = visit(server), server.http.base_url.port
        write(start(server, page), "Half")
        expect(page.get_by_text("Half")).to_be_visible()
    state = page.locator("#state")
    expect(state).to_contain_text("cannot be reached")
    with scripted_server(port=port, name="other") as server:
        server.engine.info = replace(server.engine.info, modes=("auto", "mtp"), images=RULES)
        expect(page.locator("#mode option")).to_have_text(["auto", "mtp"])
        expect(page.locator("#model")).to_contain_text("other")
        expect(button(page, "Add image")).to_be_visible()
        expect(state).to_be_empty()
        button(page, "Retry").click()
        expect(page.locator("article.assistant")).to_contain_text(["Hi."])
        expect(page.get_by_role("alert")).to_be_empty()


def test_the_page_says_when_the_model_loads_and_sleeps(server, visit):
    page, health = visit(server), server.http.get("/health").json()
    page.route("**/health", lambda route: route.fulfill(json=health))
    for state, words in (("loading", "is loading"), ("asleep", "is asleep")):
        health["state"] = state
        expect(page.locator("#state")).to_contain_text(words)
    answered(server, page, "Wake up", "Awake")


def test_a_double_click_sends_once_and_a_stop_is_announced(server, visit):
    server.engine.say("So far", finish=None)
    page = visit(server)
    page.get_by_label("Message").fill("Hello")
    button(page, "Send").dblclick()
    expect(page.get_by_text("So far")).to_be_visible()
    [job] = server.engine.jobs
    write(job, " so good")
    expect(page.get_by_text("So far so good")).to_be_visible()
    button(page, "Stop").click()
    expect(page.get_by_role("status")).to_have_text("The reply was stopped.")


def test_the_switches_and_a_cleared_chat_survive_a_reload(server, visit):
    page = visit(server)
    answered(server, page, "Hello", "Bees")
    page.get_by_label("Think").uncheck()
    button(page, "Settings").click()
    page.get_by_label("Tint").uncheck()
    button(page, "New chat").dblclick()
    expect(page.get_by_text("Bees")).to_have_count(0)
    page.reload()
    expect(page.locator("#think:checked, #tint:checked")).to_have_count(0)
    page.get_by_role("button", name="Undo").click()
    assert "Bees" in prompt_of(start(server, page))


def test_the_right_key_sends_the_waiting_message(visit):
    with scripted_server(api_key="sesame") as server:
        for name in ("Send", "Unlock"):
            page = visit(server)
            page.get_by_label("API key").fill("wrong")
            say(page, "Hello")
            expect(page.get_by_role("alert")).to_contain_text("That key is wrong")
            page.get_by_label("API key").fill("sesame")
            button(page, name).click()
            expect(page.get_by_text("Hi.")).to_be_visible()
        assert len(server.engine.jobs) == 2


def test_a_full_context_offers_a_way_on(server, visit):
    page = visit(server)
    answered(server, page, "Oldest", "First")
    answered(server, page, "Newer", "Second")
    server.engine.refusal = too_long(5000, 4096)
    say(page, "Newest")
    expect(page.get_by_role("alert")).to_contain_text("filled the model's context")
    server.engine.reset()
    page.get_by_role("button", name="Forget the older half").click()
    expect(page.get_by_text("Hi.")).to_be_visible()
    prompt = prompt_of(server.engine.jobs[-1])
    assert [word in prompt for word in ("Oldest", "Newer", "Newest")] == [False, True, True]


def test_the_last_turn_is_regenerated_edited_and_copied(server, visit):
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    answered(server, page, "Hello", "First")
    server.engine.refusal = RequestError("No.")
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_have_text("No.")
    expect(page.get_by_text("First")).to_be_visible()
    server.engine.reset()
    button(page, "Regenerate").click()
    expect(page.locator("article")).to_contain_text(["Hello", "Hi."])
    server.engine.say("</think>**Third**")
    button(page, "Edit message").click()
    page.get_by_label("Edited text").fill("Goodbye")
    button(page, "Ask again").click()
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "**Third**"
    expect(page.locator("article")).to_have_count(2)
    prompt = prompt_of(server.engine.jobs[-1])
    assert [word in prompt for word in ("Hello", "First", "Hi.", "Goodbye")] == [False, False, False, True]


def test_images_that_the_tab_cannot_keep_are_said_to_be_gone(server, visit, monkeypatch):
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, images=RULES))
    page = visit(server)
    expect(button(page, "Add image")).to_be_visible()
    page.evaluate("sessionStorage.setItem('other', 'x'.repeat(5 * 2 ** 20 - 5000))")
    page.get_by_label("Message").fill("Look")
    offer(page, "paste", saved(noise(64, 96)))
    expect(page.locator("#attached img")).to_have_count(1)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The images did not fit")
    expect(page.get_by_label("Message")).to_have_value("Look")


def test_the_view_follows_a_fast_reply_unless_the_reader_scrolls_up(server, visit):
    page = visit(server, viewport={"width": 320, "height": 500})
    job = start(server, page)
    for end in ("</think>A", "B", "C"):
        write(job, "\n\nx" * 40 + f"\n\n{end}")
    expect(page.get_by_text("C", exact=True)).to_be_in_viewport()
    page.locator("main").evaluate("main => new Promise(done => { main.onscroll = done; main.scrollTop = 0 })")
    write(job, "\n\nx" * 40 + "\n\nD")
    expect(page.get_by_text("D", exact=True)).to_be_attached()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.locator("main").evaluate("main => main.scrollTop") == 0


def test_nothing_overflows_a_narrow_screen(server, visit):
    for path, last in (("/", "#mode option"), ("/docs", ".opblock")):
        page = visit(server, path)
        expect(page.locator(last).first).to_be_attached()
        for width in (320, 390):
            page.set_viewport_size({"width": width, "height": 640})
            widths = page.locator("html, body > header").evaluate_all("all => all.map(n => n.scrollWidth)")
            assert widths == [width, width]


def test_think_takes_effect_on_a_server_whose_default_is_not_to(server, visit, monkeypatch):
    unthinking = replace(server.manager.loaded, defaults=RequestDefaults(reasoning_effort="none"))
    monkeypatch.setattr(server.manager, "loaded", unthinking)
    assert not start(server, visit(server)).request.thinking_off
