import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.engine import device, memory, startup
from clover_serve.engine.batching import limits_beside
from clover_serve.engine.memory import GB, plan_memory
from clover_serve.kernels import Kernels
from clover_serve.model.kv_cache import cache_capacity
from clover_serve.util.errors import CloverError
from clover_serve.weights.synthetic import synthetic_checkpoint

CLOVER = synthetic_checkpoint(Kernels(), shallow=False)  # never read


def plan(limit, context=None, expert_cache=None):
    return plan_memory(CLOVER, int(limit), context, True, expert_cache)


def test_a_large_mac_gets_the_whole_context_and_takes_a_4k_prompt_in_one_chunk():
    large = plan(48 * GB)
    assert (large.context, large.footprint.token) == (131072, 20480)
    assert large.prefill.end(0, 4133) == 4133


def test_a_32_gb_mac_gets_the_context_that_fits():
    limit = 32 * 2**30 * 2 / 3
    assert 64_000 < plan(limit).context < 131072
    with pytest.raises(CloverError, match=r"Use --context \d+ or less"):
        plan(limit, 131072)


@pytest.mark.parametrize(("memory", "least_cache"), [(16, 3.5 * GB), (24, 8.5 * GB)])
def test_a_small_mac_gets_an_expert_cache_and_an_agents_context(memory, least_cache):
    small = plan(memory * 2**30 * 2 / 3)
    assert small.experts.slots * small.experts.sizes.slot > least_cache
    assert small.context >= 65536
    assert small.prefill.tokens >= 2048


def test_a_context_that_was_asked_for_comes_out_of_the_automatic_cache():
    short, long = plan(11.4 * GB, 8192), plan(11.4 * GB, 131072)
    assert (short.context, long.context) == (8192, 131072)
    assert short.experts.slots > long.experts.slots


def test_an_expert_cache_is_as_large_as_was_asked_and_none_if_that_is_all_of_them():
    asked = plan(48 * GB, expert_cache=4 * GB).experts
    assert 4 * GB - asked.sizes.slot < asked.slots * asked.sizes.slot <= 4 * GB
    assert plan(48 * GB).experts is plan(48 * GB, expert_cache=19 * GB).experts is None
    assert plan(32 * 2**30 * 2 / 3, 131072, 14 * GB).context == 131072


@pytest.mark.parametrize(
    ("limit", "context", "expert_cache", "advice"),
    [
        (11.4 * GB, None, 9 * GB, r"Give less than 7\.\d GB"),
        (11.4 * GB, None, 40 * GB, r"Give less than 7\.\d GB"),
        (11.4 * GB, 131072, 7 * GB, "or a smaller --expert-cache"),
        (5 * GB, 131072, None, r"Use --context \d+ or less, or --kv-bits 8\.$"),
        (3 * GB, None, None, r"needs 4\.\d GB of memory even with its experts on disk, .* 3\.0 GB"),
        (3 * GB, None, GB, "even with its experts on disk"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_way_out(limit, context, expert_cache, advice):
    with pytest.raises(CloverError, match=advice):
        plan(limit, context, expert_cache)


@given(st.integers(5 * GB, 22 * GB) | st.integers(22 * GB, 500 * GB), st.integers(0, 131071))
def test_the_plan_adds_up_and_a_shared_pass_stays_short(limit, start):
    made = plan(limit)
    assert made.weights + made.scratch + made.sequences == limit
    assert made.footprint.alone(made.context) <= made.most_cached <= made.sequences
    end = limits_beside(8, made).end(start, 131072)
    assert start < end
    assert (end - start) * end <= made.mixed.area


def on_a_mac(working_set, context=None, tower=0):
    return plan_memory(
        CLOVER, int(working_set), context, True, tower=tower, threshold=int(0.95 * working_set)
    )


@pytest.mark.parametrize(
    ("working_set", "share", "context"),
    [(22.9, 1, 65536), (26.8, 0.95, 131072), (29.0, 0.95, 131072), (38.7, 0.95, 131072), (17.2, 0.95, 65536)],
)
def test_the_plan_stays_below_mlxs_threshold_where_an_agents_context_fits(working_set, share, context):
    made = on_a_mac(working_set * GB)
    assert made.total == pytest.approx(share * working_set * GB, abs=1)
    assert made.context >= context if made.experts else made.context == context


def test_the_threshold_costs_neither_resident_experts_nor_a_context_that_was_asked_for():
    assert on_a_mac(21.7 * GB, 8192).experts is None
    assert on_a_mac(22.9 * GB, 8192).total < 22 * GB
    assert on_a_mac(24.5 * GB, 131072).total == 24.5 * GB


@pytest.mark.parametrize("working_set", [11.4, 17.2, 24.5, 29.0])
def test_the_vision_tower_fits_beside_a_whole_context(working_set):
    made = on_a_mac(working_set * GB, tower=GB)
    assert made.sequences >= made.footprint.alone(made.context) + GB
    assert bool(made.experts) == bool(on_a_mac(working_set * GB).experts)


@pytest.mark.parametrize("context", [None, 65536])
def test_an_agents_context_comes_before_the_vision_tower(context):
    made = on_a_mac(22.9 * GB, context, tower=GB)
    assert (made.context, made.tower, made.experts) == (65536, 0, None)


@pytest.mark.parametrize("tower", [0, GB])
@pytest.mark.parametrize("threshold", [0.95, 1])
def test_more_memory_never_gives_less_context(tower, threshold):
    limits = [int(tenths * GB / 10) for tenths in (*range(45, 200, 9), *range(200, 290, 2))]
    contexts = [
        plan_memory(CLOVER, n, None, True, tower=tower, threshold=int(threshold * n)).context for n in limits
    ]
    assert contexts == sorted(contexts)
    assert {65536, 131072} < set(contexts)


@pytest.mark.parametrize("limit", [5.7, 8, 11.4])
def test_a_small_models_context_does_not_crowd_out_its_prefill(monkeypatch, limit):
    """With the sizes of Qwen3.5-4B and its drafter."""
    monkeypatch.setattr(type(CLOVER), "nbytes", int(2.9 * GB))
    monkeypatch.setattr(memory.ExpertSizes, "of", lambda target: None)
    monkeypatch.setattr(
        memory.Footprint, "of", lambda checkpoint: memory.Footprint(3 * 36864, GB // 10, GB // 6)
    )
    made = plan(limit * GB)
    assert made.context < 131072 and made.prefill.tokens >= 1024


def test_the_default_budget_leaves_room_for_the_host(monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: False)
    monkeypatch.setattr(device.mx, "get_active_memory", lambda: 0)
    for free, limit in ((24 * GB, 23.2 * GB), (GB, 0.75 * GB)):
        monkeypatch.setattr(device.machine, "free_memory", lambda free=free: free)
        assert device.memory_limit() == limit


def test_a_long_cache_grows_by_a_quarter_at_most():
    for rows in range(32768, 262144, 1000):
        assert rows <= cache_capacity(rows, 4096, 262144) <= 1.25 * rows


def test_clover_gets_its_backbones_context_only_when_asked(caplog):
    assert on_a_mac(38.7 * GB).context == 131072
    startup.advise(longest := on_a_mac(38.7 * GB, 262144), 131072, 38 * GB, 0)
    assert longest.context == 262144
    assert "authors state a context of 131072" in caplog.text
    with pytest.raises(CloverError, match="from 2 to this model's 262144"):
        on_a_mac(100 * GB, 262145)


@pytest.mark.parametrize(("working_set", "told"), [(22.9, True), (26.8, False)])
def test_a_plan_above_the_threshold_names_the_ways_out(caplog, working_set, told):
    startup.advise(on_a_mac(working_set * GB), 131072, int(0.95 * working_set * GB), 0)
    assert ("--kv-bits 8" in caplog.text, "iogpu.wired_limit_mb=24576" in caplog.text) == (told, told)
