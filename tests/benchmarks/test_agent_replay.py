"""A short form of the agent's conversation, against the real command."""

from dataclasses import replace

import pytest

from benchmarks.agent_replay import gauges, replay, report
from tests.serving import serve


@pytest.fixture(scope="module")
def played():
    """Twelve turns have every kind of request."""
    with serve("--model", "demo", "--context", 8192, "--memory-limit", 0.15) as server:
        idle = gauges(server)["clover_memory_bytes"]
        yield server, list(replay(server, turns=12, tokens=6000)), idle


def test_every_follow_up_restores_all_but_its_new_tokens(played):
    _, turns, _ = played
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


def test_the_peak_fits_the_plan_and_a_miss_or_an_overrun_would_fail_the_run(played, capsys):
    server, (*turns, last), idle = played
    assert report(server, [*turns, last], idle)
    assert not report(server, [*turns, replace(last, old_tokens=last.reply.prompt_tokens + 99)], idle)
    assert not report(server, [*turns, replace(last, peak=last.peak + 2e8)], idle)
    assert capsys.readouterr().out.count("FAILED") == 2
