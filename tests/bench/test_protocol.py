"""The protocol against a scripted server that knows only OpenAI's API."""

import json
import re
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clover_serve.bench import plot
from clover_serve.bench.client import Client
from clover_serve.bench.protocol import QUICK, BenchPlan, measure
from clover_serve.bench.report import Report
from clover_serve.util.errors import CloverError


def numbered_words(body):
    return [f"w{i}\u2028" for i in range(body["max_tokens"])]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/v1/models":
            return self.reply(404, "")
        return self.reply(200, json.dumps({"data": [{"id": "other", "max_model_len": self.server.context}]}))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        prompt = sum(5 + len(message["content"].split()) for message in body["messages"])
        if server.strict and "top_k" in body:
            return self.reply(400, '{"error": {"message": "Unknown parameter"}}')
        if prompt + body["max_tokens"] > server.context:
            return self.reply(400, '{"error": {"message": "Too long"}}')
        if body["max_tokens"] == QUICK.reply:
            server.together.wait(60)
        chunks = [{"choices": [{"delta": {server.field: piece}}]} for piece in server.write(body)]
        usage = {"prompt_tokens": prompt, "completion_tokens": len(chunks)}
        chunks.append(server.ending or {"usage": usage | {"prompt_tokens_details": server.cache}})
        events = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)
        return self.reply(200, f": keep-alive\n\n{events}data: [DONE]\n\n")

    def reply(self, status, text):
        self.send_response(status if self.headers["Authorization"] == "Bearer key" else 401)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(bodies=[], context=10**5, strict=False, field="content", ending=None, cache=None)
        server.together, server.write = threading.Barrier(1), numbered_words
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def bench(server, plan=QUICK, key="key", modes=()):
    report = Report({})
    with closing(Client(f"http://127.0.0.1:{server.server_port}", key)) as client:
        measure(client, replace(plan, pause_seconds=0), report, "server", modes)
    return report


def test_the_full_protocol_asks_what_kapitsa_asks(server):
    rows = bench(server, BenchPlan(edit_file=0)).rows
    assert [(row.test, row.size, {len(runs) for runs in row.runs.values()}, row.notes) for row in rows] == [
        ("sampled", 0, {5}, []),
        ("greedy", 0, {5}, []),
        ("prefill", 4133, {1}, []),
        ("follow-up", 4133, {3}, []),
        ("prefill", 16286, {1}, []),
        ("follow-up", 16286, {3}, []),
    ]
    for row in rows[2::2]:
        assert row.runs["prompt_tokens"] == [pytest.approx(row.size, rel=0.01)]
    decodes = [(b["temperature"], b["top_p"], b["top_k"]) for b in server.bodies if b["max_tokens"] == 512]
    assert decodes == [(0.6, 0.95, 20)] * 8 + [(0, 1, 1)] * 5
    assert sum("tools" in body for body in server.bodies) == 1
    for body in server.bodies:
        assert (body["chat_template_kwargs"], body["reasoning_effort"]) == (
            {"enable_thinking": False},
            "none",
        )
        assert not body.keys() & {"decode", "ignore_eos", "repetition_penalty"}


@pytest.mark.parametrize("obeys", [True, False])
def test_the_edit_shows_a_numbered_file_and_notes_a_reply_that_is_not_its_edit(server, obeys):
    def rewritten(body):
        lines = re.findall(r"^\d+: (.*\n)", body["messages"][-1]["content"], re.MULTILINE)
        return [line.replace("limit", "most") for line in lines] if obeys and lines else numbered_words(body)

    server.write = rewritten
    (row,) = [row for row in bench(server, replace(QUICK, runs=2, edit_file=300)).rows if row.test == "edit"]
    assert len(row.runs["decode_tps"]) == 2
    assert any("not the edit" in note for note in row.notes) != obeys


def test_no_two_conversations_start_alike(server):
    bench(server)
    assert len({body["messages"][0]["content"][:6] for body in server.bodies}) == len(server.bodies)


def test_a_strict_server_is_measured_with_standard_fields_and_the_report_says_so(server):
    server.strict = True
    report = bench(server)
    assert all(row.runs for row in report.rows)
    assert "refused extensions" in report.about["settings"]


def test_reasoning_voids_a_run(server):
    server.field = "reasoning_content"
    assert {(bool(row.runs), row.notes[0][:4]) for row in bench(server).rows} == {(False, "Void")}


def test_a_cached_prompt_voids_a_prefill(server):
    server.cache = {"cached_tokens": 17}
    assert [bool(row.runs) for row in bench(server).rows] == [True, True, False]


def test_a_small_context_shrinks_the_prefill_and_skips_what_cannot_fit(server):
    server.context = 200
    *_, prefill, swept = bench(server, replace(QUICK, contexts=(4096,))).rows
    assert 100 < prefill.runs["prompt_tokens"][0] < 200
    assert (swept.runs, swept.notes) == ({}, ["Skipped: it does not fit the context of 200 tokens."])


def test_concurrent_requests_are_in_flight_together(server):
    server.together = threading.Barrier(3)
    (row,) = bench(server, replace(QUICK, runs=0, prefills=(), concurrency=(3,))).rows
    assert (len(row.runs["decode_tps"]), len(row.runs["total_tps"])) == (3, 1)


def test_agents_share_a_cached_prefix_then_call_a_tool_and_edit_a_file(server):
    server.cache = {"cached_tokens": 400}
    report = bench(server, replace(QUICK, runs=0, prefills=(), agents=(1, 4)))
    assert [(row.size, len(row.runs["decode_tps"]), len(row.runs["total_tps"])) for row in report.rows] == [
        (1, 1, 1),
        (4, 4, 1),
    ]
    assert report.rows[0].runs["cached_percent"] == [40000 / report.rows[0].runs["prompt_tokens"][0]]
    turns = [body["messages"] for body in server.bodies if "tools" in body]
    assert len({messages[0]["content"] for messages in turns}) == 1
    assert len(turns[0][0]["content"].split()) == pytest.approx(QUICK.agent_prefix, rel=0.2)
    edits = [messages for messages in turns if messages[-1]["role"] == "tool"]
    assert (len(turns), len(edits), len({messages[-1]["content"] for messages in edits})) == (12, 5, 4)
    assert all(messages[:2] in turns for messages in edits)


def test_the_report_states_the_settings_that_were_sent(server):
    table = bench(server).table()
    body = next(body for body in server.bodies if body["max_tokens"] == QUICK.reply)
    sent = "temperature {temperature}, top_p {top_p}, top_k {top_k} ".format(**body)
    assert f"settings: {sent}" in table
    assert "replies of 64 tokens; 1 run of each decode" in table


def test_the_plot_shows_the_points_of_both_sweeps(server):
    report = bench(server, replace(QUICK, contexts=(500, 2000), concurrency=(1, 2)))
    lines = [axes.lines[0] for axes in plot.draw(report).axes]
    assert [list(line.get_xdata()) for line in lines] == [[500, 2000], [500, 2000], [1, 2], [1, 2]]
    assert list(lines[2].get_ydata()) == [row.runs["total_tps"][0] for row in report.rows[-2:]]


@pytest.mark.parametrize(
    ("ending", "options", "words"),
    [
        (None, {"key": "wrong"}, "--api-key"),
        (None, {"modes": ["spec"]}, "do not offer the mode spec"),
        ({"choices": []}, {}, "without `usage`"),
        ({"error": {"message": "Out of memory."}}, {}, "Out of memory"),
        (["nonsense"], {}, "OpenAI's format"),
    ],
)
def test_a_server_that_cannot_be_measured_gives_a_reason(server, ending, options, words):
    server.ending = ending
    with pytest.raises(CloverError, match=words):
        bench(server, **options)
