"""The server's half of the chat page's Markdown. test_pages.py has what the browser makes of it."""

import re

from hypothesis import given
from hypothesis import strategies as st

from clover_serve.api import markdown

PIECES = [
    "a",
    " ",
    "\n",
    "\n\n",
    "*",
    "**",
    "_",
    "`",
    "```",
    "> ",
    "- ",
    "1. ",
    "|",
    "|-",
    "$$",
    "\\",
    "# ",
    "~~",
]
PIECES += ["[", "![", "](", ")", "<img src=x>", "https://a.example", "javascript:b", "<javascript:c>", "&lt;"]
TAGS = "p|a|em|strong|s|code|pre|span|hr|h[1-6]|[uo]l|li|blockquote|table|thead|tbody|t[rhd]"


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_gives_balanced_marks_of_harmless_elements(text):
    for block in markdown.blocks(text):
        starts = [mark for mark in block["marks"] if isinstance(mark, dict)]
        assert len(starts) == block["marks"].count(None) > 0
        assert all(re.fullmatch(TAGS, mark["tag"]) for mark in starts)
        assert all(mark.get("href", "https://").startswith("https://") for mark in starts)


@given(
    st.text("ab1 \t\n\"'#/*<>${}é", max_size=60),
    st.sampled_from(["", "py", "console", "diff", "json", "html", "c", "php", "no-such-language"]),
)
def test_highlighting_changes_no_character_of_the_code(code, language):
    [block] = markdown.blocks(f"```{language}\n{code}\n```")
    assert "".join(mark for mark in block["marks"] if isinstance(mark, str)) == code


def test_a_text_past_a_limit_is_refused_and_the_next_is_served(server, monkeypatch):
    def status(text):
        return server.http.post("/markdown", json={"text": text}).status_code

    assert (status("a" * (markdown.MAX_CHARACTERS + 1)), status(["a"])) == (400, 400)
    with monkeypatch.context() as patch:
        patch.setattr(markdown, "MAX_SECONDS", 0)
        assert status("a") == 400
    assert status("a") == 200
