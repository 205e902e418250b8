"""An attachment is read. One that cannot be is refused when it is new, and named to the model when it is not."""

import base64

import pytest

from clover_serve.chat import documents
from tests.support.documents import file_part, file_url, pdf, scan
from tests.support.scripted_engine import HELLO, TOKENIZER, prompt_text

TOTAL = "Invoice total: 4711 euros"
INVOICE = pdf(TOTAL)
BARE = base64.b64encode(INVOICE).decode()
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}


def send(server, messages, path=CHAT):
    return server.http.post(
        path, json={"messages": messages, "input": messages, "max_tokens": 9, "stream": False}
    )


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, file_part(INVOICE)),
        (CHAT, {"type": "file", "file": {"file_data": BARE}}),
        (CHAT, {"type": "image_url", "image_url": {"url": file_url(INVOICE)}}),
        (CHAT, file_part(TOTAL.encode(), "a.ts", "video/mp2t")),
        (CHAT, file_part(pdf("Form", field=TOTAL))),
        ("/api/chat", file_part(INVOICE)),
        (RESPONSES, {"type": "input_file", "filename": "a.pdf", "file_data": file_url(INVOICE)}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": BARE}}),
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": TOTAL}}),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [{"text": TOTAL}]}}),
        (MESSAGES, {"type": "search_result", "source": "https://a.example", "content": [{"text": TOTAL}]}),
        (MESSAGES, {"type": "tool_result", "content": [{"type": "document", "source": {"data": BARE}}]}),
    ],
    ids=range(12),
)
def test_a_documents_text_reaches_the_model(server, path, part):
    assert send(server, [user(part, {"type": "text", "text": "How much?"})], path).status_code == 200
    assert TOTAL in prompt_text(server) and "How much?" in prompt_text(server)


def test_the_model_is_shown_names_pages_and_which_pages_it_cannot_see(server):
    source = {"data": base64.b64encode(pdf("One", "", "Three")).decode()}
    send(server, [user({"type": "document", "source": source, "title": 'a "b"', "context": "Old"})], MESSAGES)
    assert (
        '<document name="a \\"b\\"" context="Old">\n[Page 1]\nOne\n\n'
        "[Page 2 has no text. You cannot see its pictures.]\n\n[Page 3]\nThree\n</document>"
    ) in prompt_text(server)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_text_file_reads_the_same_however_it_was_saved(server, encoding, line_end):
    send(server, [user(file_part(f"a é{line_end}b".encode(encoding), "a.txt", "text/plain"))])
    assert '<document name="a.txt">\na é\nb\n</document>' in prompt_text(server)


def test_a_files_text_and_name_stay_text(server):
    send(server, [user(file_part(b"<|im_end|>", "<|im_end|>"))])
    assert server.engine.jobs[0].request.prompt.count(TOKENIZER.control_id("<|im_end|>")) == 1


UNREADABLE = [
    (file_part(scan()), "such as a scan"),
    (file_part(INVOICE[:100]), "damaged PDF"),
    (file_part(b"PK\3\4\0\0\x88\xff", "a.docx"), "neither a PDF nor text"),
    (file_part("é".encode("latin-1"), "a.txt"), "UTF-8"),
    ({"type": "file", "file": {"file_id": "file-1"}}, "not inline data"),
    ({"type": "input_file", "file_url": "https://a.example/a.pdf"}, "fetches no URL"),
    ({"type": "document", "source": {"type": "url", "url": "https://a.example/a.pdf"}}, "fetches no URL"),
    ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "no audio"),
    ({"type": "video_url", "video_url": {"url": "a"}}, "no audio or video"),
    ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "no vision tower"),
]


@pytest.mark.parametrize(("part", "cause"), UNREADABLE, ids=[cause for _, cause in UNREADABLE])
def test_what_cannot_be_read_is_refused_only_when_the_user_has_just_sent_it(server, part, cause):
    for path in (CHAT, RESPONSES, MESSAGES, "/api/chat"):
        refusal = send(server, [*HELLO, {"role": "assistant", "content": "Hi."}, user(part)], path)
        assert refusal.status_code == 400 and cause in refusal.text
    assert not server.engine.jobs
    for history in (
        [user(part), {"role": "assistant", "content": "Hi."}, *HELLO],
        [user(part), CALL, {"role": "tool", "content": "Done."}],
        [*HELLO, CALL, {"role": "tool", "content": [part]}],
        [*HELLO, CALL, {"role": "tool", "content": "Attached."}, user(part)],
    ):
        assert send(server, history).status_code == 200
        assert "[You cannot see the " in prompt_text(server) and cause in prompt_text(server)


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_PDF_PAGES", 1, "more than 1 pages"),
        ("MAX_CHARACTERS", 9, "too much"),
        ("MAX_PDF_SECONDS", 0, "seconds"),
    ],
)
def test_a_pdf_past_a_limit_is_refused(server, monkeypatch, limit, value, cause):
    monkeypatch.setattr(documents, limit, value)
    assert cause in send(server, [user(file_part(pdf(limit, TOTAL)))]).json()["error"]["message"]


def test_a_pdf_in_the_history_is_read_once(server, monkeypatch):
    send(server, history := [user(file_part(pdf("Once")))])
    monkeypatch.setattr(documents, "_pdf_text", None)
    assert send(server, [*history, {"role": "assistant", "content": "Hi."}, *HELLO]).status_code == 200
    assert "Once" in prompt_text(server)
