"""The chat page's conversations, in real Chromium: what is kept, and the versions of a message."""

import json
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from clover_serve.core import Failed
from clover_serve.util.errors import RequestError, too_long
from tests.support.browser import answered, button, finish, prompt_of, say, start, write
from tests.support.images import in_base64, noise, saved
from tests.support.serving import wait_for


def shows(page, *texts):
    expect(page.locator("article.user, .assistant > .markdown")).to_have_text(texts)


def titles(page):
    return page.locator("#list a")


def is_saved(page, text):
    """Wait until the browser's storage has it."""
    found = "async text => (await (await import('./static/store.js')).list([text.toLowerCase()])).length"
    wait_for(lambda: page.evaluate(found, text))


def edit(page, index, text, name="Edit message"):
    button(page, name).nth(index).click()
    page.get_by_label("Edited text").fill(text)


def test_chats_drafts_and_settings_outlive_the_tab(server, visit):
    page = visit(server)
    answered(server, page, "About bees", "They make honey.")
    page.get_by_label("Message").fill("And wasps")
    button(page, "New chat").dblclick()
    expect(page.get_by_label("Message")).to_be_empty()
    page.get_by_label("Think").uncheck()
    page.get_by_label("Mode").select_option("causal")
    button(page, "Settings").click()
    page.get_by_label("Tint").uncheck()
    page.get_by_label("System prompt").fill("Be brief.")
    write(start(server, page, "About ants"), "They dig")
    is_saved(page, "dig")
    page.close()

    page = visit(server, beside=page)
    expect(titles(page)).to_have_text(["About ants", "About bees"])
    expect(page.locator("#think:checked, #tint:checked")).to_have_count(0)
    titles(page).first.click()
    shows(page, "About ants", "They dig")
    expect(page.get_by_text("Unfinished")).to_be_visible()
    titles(page).last.click()
    expect(page.get_by_label("Message")).to_have_value("And wasps")
    job = start(server, page)
    assert (job.request.sampling.decode, "Be brief." in prompt_of(job), "honey" in prompt_of(job)) == (
        "causal",
        True,
        True,
    )


def test_a_chat_is_found_renamed_exported_and_deleted(server, visit):
    page = visit(server)
    answered(server, page, "About ants", "They dig.")
    button(page, "New chat").click()
    answered(server, page, "About bees", "They make Honey.")
    server.engine.say("</think>They **sting**.")
    button(page, "Regenerate").click()
    shows(page, "About bees", "They sting.")
    page.get_by_label("Search chats").fill("honey about")
    expect(titles(page)).to_have_text(["About bees"])
    page.get_by_label("Search chats").clear()

    button(page, "Rename").click()
    page.keyboard.type("<b>Hive/1\n")
    expect(titles(page)).to_have_text(["<b>Hive/1", "About ants"])
    exports = {}
    for name in ("Export Markdown", "Export JSON"):
        with page.expect_download() as download:
            button(page, name).click()
        exports[download.value.suggested_filename] = download.value.path().read_text()
    assert exports["b-Hive-1.md"] == "# <b>Hive/1\n\n## You\n\nAbout bees\n\n## mini\n\nThey **sting**.\n"
    texts = [message["text"] for message in json.loads(exports["b-Hive-1.json"])["messages"]]
    assert texts == ["About bees", "They make Honey.", "They **sting**."]

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    shows(page)
    page.reload()
    expect(titles(page)).to_have_text(["About ants"])


def test_two_tabs_see_each_other_and_overwrite_nothing(server, visit):
    first = visit(server)
    answered(server, first, "Hello", "Hi.")
    second = visit(server, f"/#{first.url.partition('#')[2]}", beside=first)
    shows(second, "Hello", "Hi.")
    jobs = []
    server.engine.say("", finish=None)
    for page in (first, second):
        with page.expect_response("**/chat/completions"):
            button(page, "Regenerate").click()
        jobs.append(server.engine.jobs[-1])
    button(second, "Rename").click()
    second.keyboard.type("Greetings\n")
    expect(titles(first)).to_have_text(["Greetings"])
    for job, text in zip(jobs, ("Left.", "Right."), strict=True):
        finish(job, f"</think>{text}")
    for page, text, number in ((first, "Left.", "2 / 3"), (second, "Right.", "3 / 3")):
        shows(page, "Hello", text)
        expect(page.get_by_text(number)).to_be_visible()
        expect(titles(page)).to_have_text(["Greetings"])

    job = start(server, first, "More")
    write(job, "</think>So far")
    second.once("dialog", lambda dialog: dialog.accept())
    button(second, "Delete").click()
    shows(first)
    assert job.cancelled.wait(60)
    first.reload()
    expect(first.get_by_text("Your chats are kept here")).to_be_visible()


@pytest.mark.parametrize("mishap", ["escape", "reload", "failure", "refusal"])
def test_a_regeneration_that_goes_wrong_leaves_the_earlier_answer(server, visit, mishap):
    page = visit(server)
    answered(server, page, "Hello", "The first answer.")
    server.engine.say("</think>Word", finish=None)
    server.engine.refusal = RequestError("No.") if mishap == "refusal" else None
    button(page, "Regenerate").click()
    if mishap == "refusal":
        expect(page.get_by_role("alert")).to_have_text("No.")
    else:
        is_saved(page, "Word")
        {
            "escape": lambda: page.keyboard.press("Escape"),
            "reload": page.reload,
            "failure": lambda: server.engine.jobs[-1].listener(Failed("Memory ran out.")),
        }[mishap]()
        expect(page.locator(".assistant[aria-busy=false]")).to_contain_text("Word")
        button(page, "Previous version").click()
    shows(page, "Hello", "The first answer.")


def test_a_new_chat_that_comes_to_nothing_leaves_the_old_one(server, visit):
    page = visit(server)
    answered(server, page, "Old", "Answer.")
    button(page, "New chat").click()
    server.engine.refusal = RequestError("No.")
    say(page, "Refused")
    expect(page.get_by_role("alert")).to_have_text("No.")
    server.engine.refusal = None
    start(server, page, "Stopped")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("Stopped")
    expect(titles(page)).to_have_text(["Old"])
    titles(page).click()
    shows(page, "Old", "Answer.")


def test_a_reply_goes_on_while_another_chat_is_open(server, visit):
    page = visit(server)
    job = start(server, page, "Slow")
    button(page, "New chat").click()
    answered(server, page, "Quick", "Done.")
    finish(job, "</think>At last.")
    is_saved(page, "At last")
    page.go_back()
    shows(page, "Slow", "At last.")


def test_an_edit_replaces_its_own_turn_and_the_earlier_version_stays(server, visit):
    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    answered(server, page, "One", "First")
    edit(page, 0, "Uno")
    answered(server, page, "Two", "Second")
    server.engine.say("</think>**Primero**")
    button(page, "Ask again").click()
    shows(page, "Uno", "Primero")
    assert re.findall("One|Uno|Two|First", prompt_of(server.engine.jobs[-1])) == ["Uno"]
    button(page, "Copy").last.click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "**Primero**"

    button(page, "Previous version").click()
    shows(page, "One", "First", "Two", "Second")
    edit(page, 1, "Amended", "Edit reply")
    button(page, "Save").click()
    is_saved(page, "Amended")
    page.reload()
    shows(page, "One", "First", "Two", "Amended")
    assert re.findall("Uno|First|Second|Amended", prompt_of(start(server, page))) == ["First", "Amended"]


def test_a_message_that_is_too_long_is_told_from_a_full_context(server, visit, monkeypatch):
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, context=256))
    page = visit(server)
    for text in ("Oldest", "Older " + "x " * 100, "Newer"):
        answered(server, page, text, text[:5])
    server.engine.refusal = too_long(900, 256)
    say(page, "word " * 400)
    expect(page.get_by_role("alert")).to_contain_text("This message is too long")
    expect(page.get_by_role("alert").get_by_role("button")).to_have_count(0)

    say(page, "Newest")
    expect(page.get_by_role("alert")).to_contain_text("filled the model's context")
    server.engine.reset()
    page.get_by_role("button", name="Forget the older").click()
    expect(page.get_by_text("Hi.")).to_be_visible()
    assert re.findall("Oldest|Older|Newer|Newest", prompt_of(server.engine.jobs[-1])) == [
        "Newer",
        "Newer",
        "Newest",
    ]
    expect(page.locator(".turn", has_text="no longer sees")).to_contain_text("Newer")


def test_at_320_px_the_edit_box_is_in_view_and_the_focus_stays_near(server, visit):
    page = visit(server, viewport={"width": 320, "height": 480})
    answered(server, page, "A long question. " * 40, "A long answer. " * 60)
    button(page, "Edit message").press("Enter")
    for part in (page.get_by_label("Edited text"), button(page, "Ask again")):
        expect(part).to_be_in_viewport(ratio=0.99)
    page.keyboard.press("Escape")
    expect(button(page, "Edit message")).to_be_focused()

    button(page, "Regenerate").press("Enter")
    expect(page.locator(".turn", has_text="2 / 2")).to_be_focused()
    button(page, "Previous version").press("Enter")
    expect(page.locator(".turn", has_text="1 / 2").get_by_label("Previous version")).to_be_focused()
    button(page, "Chats").press("Enter")
    expect(titles(page)).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(button(page, "Chats")).to_be_focused()


def test_a_chat_that_cannot_be_saved_says_so_and_is_saved_whole_later(server, visit):
    page = visit(server)
    page.evaluate("""() => {
      window.put = IDBObjectStore.prototype.put;
      IDBObjectStore.prototype.put = () => { throw new DOMException("Full", "QuotaExceededError") };
    }""")
    answered(server, page, "One", "First")
    expect(page.get_by_role("alert")).to_contain_text("could not save")
    button(page, "New chat").click()
    titles(page).click()
    shows(page, "One", "First")
    page.evaluate("() => { IDBObjectStore.prototype.put = put }")
    answered(server, page, "Two", "Second")
    is_saved(page, "Second")
    page.reload()
    shows(page, "One", "First", "Two", "Second")


def test_a_reload_loses_nothing_that_the_browser_had_yet_to_write(server, visit):
    page = visit(server)
    answered(server, page, "One", "First")
    page.evaluate("() => { IDBObjectStore.prototype.get = () => ({}) }")  # no write ever ends
    write(start(server, page, "Two"), "</think>So far")
    shows(page, "One", "First", "Two", "So far")
    page.reload()
    shows(page, "One", "First", "Two", "So far")


def test_the_chat_that_an_earlier_version_left_in_the_tab_is_kept(server, visit):
    def turn(text, answer, images=()):
        content, reasoning = {"text": answer, "marks": "1" * len(answer)}, {"text": "Hm.", "marks": "000"}
        reply = {
            "mode": "auto",
            "content": content,
            "reasoning": reasoning,
            "timings": None,
            "ending": "stop",
        }
        return {"text": text, "images": images, "reply": reply}

    image = f"data:image/png;base64,{in_base64(saved(noise(32, 32)))}"
    fields = {"message": "A draft", "system": "Be brief.", "temperature": "", "think": False, "tint": True}
    old = {"format": 1, "key": "", "fields": fields, "attached": [], "cleared": [turn("Cleared", "Gone")]}
    page = visit(server)
    old["turns"] = [turn("Look", "A cat", [image])]
    page.evaluate("old => sessionStorage.setItem('clover-serve', JSON.stringify(old))", old)
    for _ in range(2):
        page.reload()
        shows(page, "Look", "A cat")
        expect(titles(page)).to_have_count(2)
        expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.locator("article :is(img, .drafted)")).to_have_count(2)
