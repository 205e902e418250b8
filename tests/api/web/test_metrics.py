from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from clover_serve.core import EngineStats, Timings
from clover_serve.frontend.record import RequestRecord
from tests.support.scripted_engine import HELLO, scripted_server
from tests.support.serving import wait_for


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([sample.name.removeprefix("clover_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_request_is_counted_as_its_reply_reports_it():
    with scripted_server() as server:
        server.engine.stats = EngineStats()
        usage = server.client.chat.completions.create(model="any", messages=HELLO).usage
        wait_for(lambda: scrape(server)["request_seconds_count"])
        seen = scrape(server)
    assert seen["requests_total stop /v1/chat/completions"] == seen["first_token_seconds_count"] == 1
    assert (seen["prompt_tokens_total"], seen["reply_tokens_total"]) == (
        usage.prompt_tokens,
        usage.completion_tokens,
    )


def test_each_figure_reaches_its_own_metric():
    record = RequestRecord(
        "/v1/completions", "length", 30, 9, Timings(10, 500.0, 9, 250.0, 4, 7, 5, 20, 1), 0.6, 0.9
    )
    with scripted_server() as server:
        server.engine.stats = EngineStats(1, 2, 3, 4, 5, 6)
        for observe in server.manager.observers:
            observe(record)
            observe(replace(record, outcome="cancelled", first_token_seconds=None))
        seen = scrape(server)
        server.manager.loaded = None
        assert scrape(server)["ready"] == 0
    totals = {"prompt_tokens": 60, "cached_tokens": 40, "prefill_tokens": 20, "reply_tokens": 18, "cycles": 8}
    totals |= {"decode_tokens": 16}
    totals |= {"prefill_seconds": 1, "decode_seconds": 0.5, "draft_tokens": 14, "accepted_draft_tokens": 10}
    assert {name: seen[f"{name}_total"] for name in totals} == totals
    state = (
        "requests_running requests_queued pauses_total state_live_bytes state_cached_bytes state_budget_bytes"
    )
    assert [seen[name] for name in state.split()] == [1, 2, 3, 4, 5, 6]
    assert (seen["ready"], seen["first_token_seconds_count"], seen["request_seconds_count"]) == (1, 1, 2)
