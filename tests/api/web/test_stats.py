"""/stats: what the activity page and `status` are told."""

from hashlib import sha256
from types import SimpleNamespace

import pytest

from clover_serve.api import activity
from clover_serve.core import PrefillProgress, Timings
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.record import CacheMiss, RequestRecord
from tests.support.scripted_engine import TOKENIZER, chat, scripted_server

TURNS = [("system", "Be brief."), ("user", "Hello"), ("a secret", "Hi."), ("assistant", "")]
PARTS = [TOKENIZER.encode(f"<|im_start|>{role}\n{text}<|im_end|>\n") for role, text in TURNS]


@pytest.mark.parametrize(
    ("turns", "more", "expected"),
    [(0, 0, (1, "system")), (1, -1, (1, "system")), (1, 0, (2, "user")), (2, 3, (3, None))],
)
def test_a_miss_is_placed_in_the_first_turn_that_was_not_cached_whole(turns, more, expected):
    prompt = [token for part in PARTS for token in part]
    cached = sum(map(len, PARTS[:turns])) + more
    assert CacheMiss.find(prompt, cached, TOKENIZER) == CacheMiss(expected[0], 4, expected[1])
    assert CacheMiss.find(TOKENIZER.encode("raw text"), 1, TOKENIZER) is None


def test_it_needs_the_key_or_its_digest_and_holds_no_text():
    digest = sha256(b"sesame").hexdigest()
    with scripted_server("sesame") as server:
        chat(server, [{"role": "user", "content": "Aardvark"}])
        asked = [("/stats", ""), ("/stats", "sesame"), ("/stats", digest), ("/v1/models", digest)]
        replies = [server.http.get(path, headers={"x-api-key": key}) for path, key in asked]
    assert [reply.status_code for reply in replies] == [401, 200, 200, 401]
    assert (len(replies[1].json()["requests"]), "Aardvark" in replies[1].text) == (1, False)


def test_work_is_plotted_when_it_was_done_and_is_then_forgotten(monkeypatch):
    clock = SimpleNamespace(time=lambda: 1000.0)
    monkeypatch.setattr(activity, "time", clock)
    seen = activity.Activity(manager := ModelManager())
    # 5 s in the queue, 10 s of prefill, and 5 s of decoding.
    timings = Timings(600, 10_000.0, 101, 5000.0, 25, 0, 0, cache_n=400, first_n=1)
    seen.observe(RequestRecord("/v1/messages", "stop", 1000, 101, timings, 15.0, 20.0))
    unread = Timings(3000, 0.0, 0, 0.0, 0, 0, 0)
    progress = PrefillProgress(3000, 1000, 1200, 5000.0)
    manager.in_flight.append(
        lambda: RequestRecord("/v1/messages", "running", 3000, 0, unread, None, 5.0, progress)
    )
    manager.in_flight.append(lambda: RequestRecord("/v1/messages", "running", 3000, 0, unread, None, 0.0))

    report = seen.report()
    assert {name: values[-5:] for name, values in report["history"].items()} == {
        "requests": [0, 1, 1, 1, 2],
        "prefill": [0, 0, 60, 60, 40],
        "decode": [0, 0, 0, 0, 20.2],
    }
    assert report["recent"] == {
        "prompt_tokens": 4000,
        "cached_tokens": 1400,
        "prefill_rate": 800 / 15,
        "decode_rate": 20,
        "tokens_per_cycle": 4,
    }
    assert [row["computed_tokens"] for row in report["requests"]] == [0, 200, 600]
    manager.in_flight.clear()
    clock.time = lambda: 1600.0
    assert not any(map(any, seen.report()["history"].values()))
