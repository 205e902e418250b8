"""Every Mac has a model that fits."""

import pytest

from clover_serve.store.fitting import Budget, best, fits, table


@pytest.mark.parametrize(
    ("gib", "name"),
    [(8, "qwen3.5-2b"), (16, "qwen3.5-9b"), (24, "qwen3.5-9b"), (32, "clover"), (128, "clover")],
)
def test_the_best_choice_is_in_memory_and_holds_an_agents_context(gib, name):
    choice = best(choices := fits(Budget.of_mac(gib)))
    assert (choice.name, choice.experts_on_disk, choice.context >= 65536) == (name, False, True)
    assert table(choices)[-1].endswith(f"clover-serve {name}")
    assert ("qwen3.8-27b" in [fit.name for fit in choices]) == (gib >= 32)


def test_where_nothing_fits_the_demo_is_offered():
    assert "clover-serve demo" in table(fits(Budget(10**8)))[-1]
