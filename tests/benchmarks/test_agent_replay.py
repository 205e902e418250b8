"""A short form of the agent's conversation, against the real command."""

from dataclasses import replace

import pytest

from benchmarks.agent_replay import replay, report
from tests.support.serving import serve


@pytest.fixture(scope="module")
def played():
    """Twelve turns have every kind of request. The budget cannot hold the last of them twice."""
    with serve("--model", "demo", "--context", 8192, "--memory-limit", 0.05) as server:
        yield server, list(replay(server, turns=12, tokens=7000))


def test_every_follow_up_restores_all_but_its_new_tokens(played):
    _, turns = played
    assert [turn.kind for turn in turns if turn.missed] == []
    assert {turn.kind for turn in turns if turn.old_tokens > 500} == {
        "tool loop",
        "timed out, sent again",
        "reply interrupted",
        "prompt taken back",
        "moving status message",
        "reasoning dropped",
        "summary of the history",
    }


def test_a_miss_or_a_peak_past_the_plan_fails_the_run(played, capsys):
    server, (*turns, last) = played
    idle = last.peak  # in so small a plan, the real figure is mostly the interpreter's
    assert report(server, [*turns, last], idle)
    assert not report(server, [*turns, replace(last, old_tokens=last.reply.prompt_tokens + 99)], idle)
    assert not report(server, [*turns, replace(last, peak=last.peak + 2e8)], idle)
    assert capsys.readouterr().out.count("FAILED") == 2
