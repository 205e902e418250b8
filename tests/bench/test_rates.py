import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.bench import prompts, rates
from clover_serve.bench.client import TimedReply
from clover_serve.bench.report import Report, Row


def test_a_slow_start_and_end_stay_out_of_the_decode_rate():
    times = [*range(16), *(15 + step / 100 for step in range(1, 493)), 30, 31, 32, 33]
    reply = TimedReply([(time, "x" * (1 + i % 7)) for i, time in enumerate(times)], tokens=512)
    assert rates.decode_rate(reply) == (pytest.approx(100), False)


@given(st.lists(st.integers(1, 32), min_size=2, max_size=60))
def test_the_rate_does_not_depend_on_how_tokens_are_grouped_into_events(groups):
    pieces = [(5 + sum(groups[: i + 1]) / 40, "abc" * size) for i, size in enumerate(groups)]
    assert rates.decode_rate(TimedReply(pieces, tokens=sum(groups))) == (pytest.approx(40), False)


def test_tokens_without_text_count_when_they_came():
    reply = TimedReply(tokens=100)
    for step in range(100):
        reply.add({"choices": [{"delta": {"content": "x" * (step < 30)}, "token_ids": [7]}]}, step / 50)
    assert rates.decode_rate(reply) == (pytest.approx(50), False)


@pytest.mark.parametrize("pieces", [[], [(2.0, "all at once")]])
def test_a_reply_without_two_events_is_timed_whole_and_says_so(pieces):
    assert rates.decode_rate(TimedReply(pieces, seconds=2.0, tokens=64)) == (32, True)


def test_the_token_that_prefill_chose_is_not_credited_to_a_cycle():
    reply = TimedReply(timings={"predicted_n": 13, "predicted_ms": 40.0, "cycles": 4})
    assert rates.cycle_costs(reply, "dflash") == {"tokens_per_cycle": 3, "ms_per_cycle": 10}
    assert rates.cycle_costs(reply, "diffusion")["tokens_per_cycle"] == 3.25
    assert rates.cycle_costs(TimedReply(timings={"predicted_n": 13}), None) == {}


def test_a_loop_is_told_from_code():
    assert rates.loops("round and round we go " * 20)
    assert not rates.loops(prompts.source_code(2000))
    assert not rates.loops("")


def test_the_long_prompt_is_python():
    assert len(ast.parse(prompts.source_code(5000).rpartition("\n\n\n")[0]).body) > 10


def test_the_table_gives_medians_ranges_and_notes():
    row = Row("dflash", "greedy", runs={"decode_tps": [300, 250, 334]}, notes=["Why."])
    assert Report({"model": "m"}, [row]).table().splitlines() == [
        "model: m",
        "",
        "        test                   decode tok/s",
        "dflash  decode, greedy  300.0 (250.0-334.0)  [1]",
        "",
        "[1] Why.",
    ]
