"""The pages in real Chromium, on the real HTTP server. Each test plays the engine's part."""

import base64
import re
from dataclasses import replace

from playwright.sync_api import expect

from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import BlockProgress, EngineStats, Failed, PrefillProgress, Timings, Tokens
from clover_serve.frontend.defaults import RequestDefaults
from clover_serve.util.errors import RequestError
from tests.support.browser import (
    PHONE,
    TIMINGS,
    answered,
    button,
    offer,
    prompt_of,
    say,
    start,
    write,
)
from tests.support.images import RULES, noise, picture, saved, seeing_model
from tests.support.scripted_engine import STOP, TOKENIZER, chat, scripted_server
from tests.support.serving import serve, wait_for

RENDER = """async ([text, step]) => {
  const { MarkdownView } = await import("./static/markdown.js");
  const view = new MarkdownView();
  const wait = window.setTimeout;
  window.setTimeout = (then, ms) => wait(then, ms < 1000 ? 0 : ms); // no pauses between requests
  for (let end = step; end < text.length + step; end += step) {
    view.show(text.slice(0, end), "");
    while (view.node.querySelector(".plain")) await new Promise((resume) => wait(resume));
  }
  window.setTimeout = wait;
  for (const node of view.node.querySelectorAll("figcaption")) node.remove();
  for (const node of view.node.querySelectorAll("*"))
    for (const name of ["title", "target", "rel", "tabindex"]) node.removeAttribute(name);
  return view.node.innerHTML;
}"""
WATCH = """() => {
  window.seen = [];
  const look = () => {
    const reply = [...document.querySelectorAll(".assistant")].at(-1);
    const cells = [...(reply?.querySelectorAll(".block span") ?? [])].map((cell) => cell.textContent);
    const state = JSON.stringify([cells, reply?.querySelector(":scope > .markdown").textContent]);
    if (cells.length && state !== JSON.stringify(seen.at(-1))) seen.push(JSON.parse(state));
  };
  new MutationObserver(look).observe(document.querySelector("main"), { childList: true, subtree: true });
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
    "main.py, <b>x</b> [a](javascript:b)": "<p>main.py, &lt;b&gt;x&lt;/b&gt; [a](javascript:b)</p>",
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
    button(page, "New chat").click()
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
    page.get_by_text("Thoughts").click()
    expect(page.locator(".thinking p")).to_have_text(markup)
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
    assert {text: page.evaluate(RENDER, [text, len(text)]) for text in MARKDOWN} == MARKDOWN
    everything = "\n\n".join(MARKDOWN).replace("# c", "# c\n```") + "\r\n\r\n1. a\r\n\r\n2. b\r\n\r\nc"
    assert page.evaluate(RENDER, [everything, 13]) == page.evaluate(RENDER, [everything, len(everything)])
    for unit in ("> ", "- ", "**a ", "[a](", "`", "$a ", "\\(", "http://(a)."):  # a model that repeats itself
        assert page.evaluate(RENDER, [unit * 300 + "b" + " a**" * 300, 20000])


def test_a_long_reply_is_parsed_only_at_its_end_and_shows_without_the_server(server, visit):
    page = visit(server)
    job = start(server, page)
    write(job, "</think>" + "An old paragraph.\n\n" * 20 + "One.\n\n```py\nif x:")
    expect(page.locator("pre .keyword")).to_have_text("if")
    with page.expect_request("**/markdown") as sent:
        write(job, " return 1", drafted=True)
    assert sent.value.post_data_json["text"] == "One.\n\n```py\nif x: return 1"
    expect(page.locator("pre .keyword .drafted")).to_have_text("return")
    page.route("**/markdown", lambda route: route.abort())
    write(job, " + 2")
    expect(page.locator("pre")).to_have_text("if x: return 1 + 2")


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


def test_images_are_pasted_dropped_and_picked(server, visit, monkeypatch):
    page = visit(server)
    expect(page.get_by_label("Mode")).not_to_be_empty()
    offer(page, "paste", saved(noise(32, 32)))
    expect(page.get_by_role("alert")).to_contain_text("this model reads text only.")

    template = ChatTemplate.load(seeing_model(), Tokenizer.load(seeing_model()))
    monkeypatch.setattr(server.manager, "loaded", replace(server.manager.loaded, template=template))
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, images=RULES))
    page.reload()
    with page.expect_file_chooser() as chooser:
        expect(page.get_by_label("Mode")).not_to_be_empty()
        button(page, "Attach").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": saved(noise(32, 32))})
    offer(page, "paste", saved(noise(64, 96)))
    offer(page, "drop", saved(noise(400, 1600)))  # large enough for the page to scale it
    offer(page, "drop", b"text", "<b>.txt")
    expect(page.get_by_role("alert")).to_contain_text("<b>.txt cannot be read")
    page.get_by_role("button", name="Remove a.png").click()
    job = start(server, page, "")
    pasted, dropped = (span.image for span in job.request.images)
    assert (pasted, dropped.rows, dropped.columns) == (picture(2, 3), 4, 16)
    expect(page.locator("#attached img")).to_have_count(0)

    job.listener(Tokens((*TOKENIZER.encode("</think>Hi"), STOP), None, TIMINGS, "stop"))
    expect(page.get_by_role("status")).to_have_text("Clover has answered.")
    page = visit(server, beside=page)
    page.get_by_role("link", name="shot.png").click()
    expect(page.locator("article img")).to_have_count(2)
    assert start(server, page).request.images == job.request.images


def test_each_reply_names_its_mode_and_diffusion_can_be_replayed(server, visit):
    page = visit(server)
    page.get_by_label("Mode").select_option("causal")
    answered(server, page, "One", "First")
    page.get_by_label("Mode").select_option("diffusion")
    job = start(server, page)
    a, b = (TOKENIZER.encode(letter)[0] for letter in "ab")
    for block in ((None, b, None), (a, b, None), (a, b, STOP)):  # all within one frame
        job.listener(BlockProgress(block))
    job.listener(Tokens((a, b, STOP), None, TIMINGS, "stop"))
    expect(page.get_by_text("pass 3 of 3")).to_be_visible()

    page.reload()
    expect(page.locator(".mode")).to_have_text(["causal", "diffusion"])
    page.evaluate(WATCH)
    button(page, "Replay").click()
    page.wait_for_function("() => seen.at(-1)?.[0][2] && seen.length > 3")
    assert ["".join(cells) for cells, _ in page.evaluate("seen")][-4:] == ["", "b", "ab", "abend"]
    page.get_by_label("Pass").last.fill("0")
    expect(page.locator(".block span")).to_have_text(["", "b", ""])


def test_the_page_follows_the_server_and_a_failed_reply_is_retried(visit):
    with scripted_server() as server:
        page, port = visit(server), server.http.base_url.port
        write(start(server, page), "Half")
        expect(page.get_by_text("Half")).to_be_visible()
    state = page.locator("#state")
    expect(state).to_contain_text("cannot be reached")
    expect(page.get_by_role("alert")).not_to_be_empty()
    with scripted_server(port=port, name="other") as server:
        server.engine.info = replace(server.engine.info, modes=("auto", "mtp"), images=RULES)
        expect(page.locator("#mode option")).to_have_text(["auto", "mtp"])
        expect(page.locator("#model")).to_contain_text("other")
        expect(state).to_be_empty()
        expect(page.get_by_role("alert")).to_be_empty()
        expect(page.locator(".divider").last).to_have_text("The model changed from mini to other.")
        button(page, "Retry").click()
        expect(page.locator("article.assistant")).to_contain_text(["Hi."])
        expect(page.get_by_role("alert")).to_be_empty()
    with scripted_server(port=port, name="third") as server:
        expect(page.locator("#model")).to_contain_text("third")
        answered(server, page, "And you?", "Me too.")
        page.reload()
        changed = page.locator(".turn", has_text="The model changed from other to third.")
        expect(changed).to_contain_text("And you?")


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


def test_nothing_overflows_a_narrow_screen_and_every_page_can_be_dark(server, visit):
    chat(server)
    for path, last in (("/", "#mode option"), ("/docs", ".opblock"), ("/activity", "#rows tr")):
        page = visit(server, path)
        expect(page.locator(last).first).to_be_attached()
        for width in (320, 390):
            page.set_viewport_size({"width": width, "height": 640})
            widths = page.locator("html, body > header").evaluate_all("all => all.map(n => n.scrollWidth)")
            assert widths == [width, width]
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(19, 22, 20)")
        if path == "/docs":
            expect(page.locator(".info .title")).to_have_css("color", re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d"))


def test_think_takes_effect_on_a_server_whose_default_is_not_to(server, visit, monkeypatch):
    unthinking = replace(server.manager.loaded, defaults=RequestDefaults(reasoning_effort="none"))
    monkeypatch.setattr(server.manager, "loaded", unthinking)
    assert not start(server, visit(server)).request.thinking_off


def test_a_file_is_sent_as_a_file_part_and_comes_back_if_it_is_refused(server, visit):
    page = visit(server)
    offer(page, "drop", b"", "empty.txt", "text/plain")
    expect(page.get_by_role("alert")).to_have_text("empty.txt is empty.")
    offer(page, "drop", b"Total: 4711", "<i>bill.txt", "text/plain")
    server.engine.refusal = RequestError("No.")
    say(page, "How much?")
    expect(page.get_by_role("alert")).to_have_text("No.")
    server.engine.reset()
    wait_for(lambda: page.evaluate("async () => (await import('./static/store.js')).readDraft('', 'files')"))
    page.reload()
    expect(button(page, "Remove <i>bill.txt")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        button(page, "Send").click()
    data = "data:text/plain;base64," + base64.b64encode(b"Total: 4711").decode()
    assert sent.value.post_data_json["messages"][0]["content"] == [
        {"type": "file", "file": {"filename": "<i>bill.txt", "file_data": data}},
        {"type": "text", "text": "How much?"},
    ]
    expect(page.locator("article")).to_contain_text(["<i>bill.txt", "Hi."])
    assert "Total: 4711" in prompt_of(server.engine.jobs[-1])


def test_a_long_prompt_shows_how_far_it_has_been_read(server, visit):
    page = visit(server)
    job = start(server, page)
    job.listener(PrefillProgress(35_000, 5000, 15_000, 10_000.0))
    expect(page.get_by_text("Reading the prompt: 15,000 of 35,000 tokens, about 20 s left")).to_be_visible()
    assert page.get_by_role("progressbar").evaluate("bar => bar.position") == 15 / 35
    write(job, "Hm")
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_a_send_while_the_model_loads_leaves_no_notice_once_it_is_ready(server, visit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.manager, "loaded", None)
        page = visit(server)
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_have_text(
            "The model is not ready yet. Try again when it has loaded."
        )
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_a_new_key_takes_no_typing_sends_no_draft_and_serves_a_retry(visit):
    with scripted_server("old") as server:
        page, port = visit(server), server.http.base_url.port
        page.get_by_label("API key").fill("old")
        job = start(server, page)
        write(job, "Half")
        job.listener(Failed("Memory ran out."))
        expect(button(page, "Retry")).to_be_visible()
        expect(visit(server, beside=page).get_by_label("API key")).to_be_visible()  # it is this tab's alone
    page.get_by_label("Message").press_sequentially("Half a")
    with scripted_server("new", port) as server:
        expect(page.get_by_role("alert")).to_contain_text("new API key")
        page.keyboard.type(" sentence")
        page.get_by_label("API key").fill("new")
        button(page, "Unlock").click()
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.get_by_label("Message")).to_have_value("Half a sentence")
    with scripted_server("newer", port) as server:
        page.get_by_label("API key").fill("newer")
        button(page, "Retry").click()
        expect(page.get_by_text("Hi.")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_empty()
        expect(page.get_by_label("Message")).to_have_value("Half a sentence")


def test_the_activity_page_needs_the_key_and_follows_a_request(visit):
    with scripted_server("sesame") as server:
        page = visit(server, "/activity")
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        expect(page.locator("#report")).to_be_hidden()
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        server.engine.say("", finish=None)
        server.engine.stats = EngineStats(running=1, queued=5)
        with chat(
            server, [{"role": role, "content": "Aardvark"} for role in ("system", "user")], stream=True
        ):
            [job] = server.engine.jobs
            total = len(job.request.prompt)
            cached = job.request.prompt.index(job.request.prompt[0], 1)
            job.listener(PrefillProgress(total, cached, total, 10.0))
            expect(page.locator("#rows")).to_contain_text("prefill 100%")
            expect(page.locator("#tiles")).to_contain_text("1 running5 queued")
            job.listener(
                Tokens((STOP,), None, Timings(total - cached, 10.0, 7, 60.0, 4, 0, 0, cached, 1), "stop")
            )
            expect(page.locator("#rows")).to_contain_text("done")
        row = dict(
            zip(page.locator("th").all_inner_texts(), page.locator("td").all_inner_texts(), strict=True)
        )
        assert [row[name] for name in ("Cached", "Miss began at", "tok/s", "Tokens a cycle")] == [
            f"{100 * cached // total}%",
            f"token {cached}, turn 2 of 2 (user)",
            "100.0",
            "1.50",
        ]
        assert (page.locator("polyline").count(), "Aardvark" in page.content()) == (3, False)


def test_on_the_demo_causal_makes_a_token_a_cycle_and_diffusion_fills_its_cells_first(visit):
    with serve("--model", "demo") as server:
        page = visit(server)
        page.get_by_label("Think").uncheck()
        page.get_by_label("Mode").select_option("causal")
        say(page, "Who are you?")
        expect(page.get_by_role("status")).to_have_text("Clover has answered.")
        expect(page.locator(".stats").last).to_contain_text("1.00 tokens per cycle")

        button(page, "New chat").click()
        page.get_by_label("Mode").select_option("diffusion")
        page.evaluate(WATCH)
        say(page, "Sort: pear, fig, apple")
        expect(page.locator(".assistant[aria-busy=false]", has=page.locator(".block span"))).to_contain_text(
            "fig"
        )
        seen = page.evaluate("seen")
    (first_cells, first_text), (last_cells, _) = seen[0], seen[-1]
    assert (any(first_cells), first_text) == (False, "")
    assert any(all(cells) and not text for cells, text in seen)
    assert all(cell.strip() for cell in last_cells) and "end" in last_cells
