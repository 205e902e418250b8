"""`clover-serve eval`: against a scripted server that knows only OpenAI's API, and on the demo model."""

import json
import math
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.bench import servers
from clover_serve.bench.client import TimedReply
from clover_serve.bench.quality import grading
from clover_serve.bench.quality.checks import Evaluator
from clover_serve.bench.quality.material import MATERIAL
from clover_serve.bench.quality.scorecard import Scorecard
from clover_serve.cli import main, report
from clover_serve.cli.report import anonymized


def right_answer(body):
    """The text and the call of a model that makes no mistake."""
    ask = body["messages"][-1]["content"]
    if ask.startswith("Repeat this"):
        return ask.partition("\n\n")[2], None
    if edit := re.match(r"(.*)\n\nReplace every `(.*)` above with `(.*)`", ask, re.DOTALL):
        return f"```\n{edit[1].replace(edit[2], edit[3])}\n```", None
    if ask.startswith("Use write_file"):
        return "", {"name": "write_file", "arguments": {"path": "copy.txt", "text": ask.split("```")[1][1:]}}
    if room := re.search(r"PIN for the \w+ door", ask):
        return re.search(rf"{room[0]} is \d+", body["messages"][0]["content"])[0], None
    for case in MATERIAL["extractions"]:
        if ask.startswith(case["ask"]):
            return json.dumps(case["answer"]), None
    return next(
        (("", case) for case in MATERIAL["calls"] if case["ask"] == ask and "name" in case), ("Yes.", None)
    )


class OtherServer(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = {"data": [{"id": "other", "max_model_len": 20000}]}
        self.reply(*((200, json.dumps(listed)) if self.path == "/v1/models" else (404, "")))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        if self.path == "/v1/completions":
            count = len(body["prompt"].split())
            values = [None, *[server.logprob] * (count - 1), -50] if server.logprob else [-50]
            reply = {"choices": [{"logprobs": {"token_logprobs": values}}], "usage": {"prompt_tokens": count}}
            return self.reply(200, json.dumps(reply))
        if server.strict and ("chat_template_kwargs" in body or "tools" in body):
            return self.reply(500 if "tools" in body else 400, '{"error": {"message": "Unknown parameter"}}')
        text, call = server.answer(body)
        deltas = [{"content": text}]
        if body.get("chat_template_kwargs", {}).get("enable_thinking"):
            deltas.append({"reasoning_content": "Hm."})
        if call:
            pieces = [{"name": call["name"]}, *({"arguments": c} for c in json.dumps(call["arguments"]))]
            deltas += [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
        usage = {
            "prompt_tokens": len(str([body["messages"], body.get("tools")])) // 4,
            "completion_tokens": 1,
        }
        chunks = [*({"choices": [{"delta": delta}]} for delta in deltas), {"usage": usage}]
        return self.reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the verb runs in this process
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        vars(server).update(bodies=[], strict=False, logprob=-0.25, answer=right_answer)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def evaluate(server, capsys):
    def scored(*flags):
        assert main(["eval", "--url", server.url, "--json", *flags]) == 0
        card = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        return card, {(row["check"], row["name"]): row for row in card["results"]}

    return scored


def test_a_model_that_makes_no_mistake_gets_every_case(evaluate):
    card, rows = evaluate()
    assert (card["suspect"], card["perplexity"]) == ([], pytest.approx(math.exp(0.25)))
    skipped = [key for key, row in rows.items() if row["status"] == "skipped"]
    assert skipped == [("recall", "32,768 tokens"), ("modes", "all")]
    counted = [row["figures"] for row in rows.values() if "total" in row["figures"]]
    assert [(each["right"], each["total"]) for each in counted] == [
        (n, n) for n in (20, 20, 20, 20, 8, 12, 12, 8, 8, 3, 3, 3)
    ]


def test_a_broken_model_gets_no_case_and_its_code_is_not_run(server, evaluate, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    server.logprob, server.answer = math.nan, lambda _: (code, {"name": "read_file", "arguments": {}})
    card, rows = evaluate("--quick")
    assert not any(row["status"] == "ok" or row["figures"].get("right") for row in rows.values())
    assert len(card["suspect"]) == 8
    assert card["perplexity"] > 1e40
    assert code in rows["edit", "in a reply"]["misses"][0]
    assert not (tmp_path / "ran").exists()


def test_what_a_server_cannot_do_is_skipped(server, evaluate):
    server.strict, server.logprob = True, None
    card, rows = evaluate("--quick", "--only", "perplexity,tools", "--only", "json")
    assert card["perplexity"] is None
    assert [row["status"] for row in rows.values()] == ["skipped", "skipped", "skipped", "measured", "ok"]
    assert "Unknown parameter" in rows["tools", "thinking"]["result"]
    assert "response_format" in server.bodies[-1]


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--kv-bits=4", "applies to a server that eval starts"), ("--controls=agent", "is for clover")],
)
def test_flags_that_would_have_no_effect_are_refused(server, capsys, flag, words):
    assert main(["eval", "--url", server.url, flag]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("gap", "theirs", "tied"), [(0.1, 8, True), (3.0, 8, False), (0.1, 9, False)])
def test_modes_may_part_only_at_a_near_tie(gap, theirs, tied):
    """Token 1 is leading white space, which has no logprobs. Nor has the end token, 8 or 9."""
    top = [{"token": "token_id:8", "logprob": -1.0 - gap}]
    longer = TimedReply(
        token_ids=[1, 7], logprobs=[{"token": "token_id:7", "logprob": -1.0, "top_logprobs": top}]
    )
    ended = TimedReply(token_ids=[1, theirs])
    assert grading.is_near_tie(longer, ended, 1.0) == grading.is_near_tie(ended, longer, 1.0) == tied


def test_a_mode_that_changes_the_reply_is_suspect():
    with servers.clover_server(["--model=demo", "--context=512"]) as client:
        chat, card = client.chat, Scorecard({})

        def with_faulty_spec(messages, settings):
            reply = chat(messages, settings)
            if settings.get("decode") == "spec":
                reply.token_ids[3] += 1
            if settings.get("decode") == "causal":  # what a near-tie is read from
                best = [entry["top_logprobs"][0]["token"] for entry in reply.logprobs]
                assert best == [f"token_id:{token}" for token in reply.token_ids]
            return reply

        client.chat = with_faulty_spec
        Evaluator(client, client.health(), 512, {}, quick=True).run(["modes"], card)
    assert card.suspect == ["modes (spec)"]
    assert card.scores[1].figures["tokens_per_cycle"] > 2


def test_near_misses_are_wrong():
    assert not grading.is_json({"on": True}, TimedReply([(0, '{"on": 1}')]))
    assert not grading.is_json({"rolls": [4, 4]}, TimedReply([(0, '{"rolls": [4]}')]))
    assert not grading.holds_number("12345", TimedReply([(0, "12345 or 54321")]))
    assert not grading.is_text("a\n    b", TimedReply([(0, "a\n  b")]))


@given(st.text())
def test_any_reply_can_be_graded(text):
    assert grading.is_json(
        {"text": text}, TimedReply([(0, f"```json\n{json.dumps({'text': text})}\n```")])
    ) == (not text.endswith("\n"))
    assert not grading.is_call("search", {}, TimedReply(calls={0: {"name": "other", "arguments": text}}))


def test_the_report_names_no_folder_or_host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Jo Bloggs")
    model = tmp_path / "Acme Corp" / "pack"
    model.mkdir(parents=True)
    text = (
        f"{model}/config.json, '/Users/Jo Bloggs/x/y.py' /Volumes/jo/z https://jo:pw@hub.test/a 3 tok/s a/b"
    )
    assert anonymized(text, [Path(model)]) == ".../config.json, '.../y.py' .../z URL 3 tok/s a/b"


def test_one_command_reports_doctor_eval_and_bench(monkeypatch, capfd):
    run = report._run_verb  # on the tuned kernels, doctor would take minutes over Clover's shape
    monkeypatch.setattr(
        report,
        "_run_verb",
        lambda verb, words: run(verb, [*words, *["--kernels=reference"] * (verb == "doctor")]),
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    status = main(["report", "--model", "demo", "--quick", "--context", "1024", "--decode", "dflash"])
    printed, log = capfd.readouterr()
    assert status == 0, printed + log
    assert re.findall("^### (.*)", printed, re.MULTILINE) == ["doctor", "eval", "bench"]
    for pattern in (
        r"perplexity +prose .* bits a byte",
        r"modes +dflash +ok",
        r"tools +thinking .* of 4",
        "tok/s",
    ):
        assert re.search(pattern, printed)
    assert not re.search(r"\s/\w+/", printed)
