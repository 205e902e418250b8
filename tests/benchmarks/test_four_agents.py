"""A short form of the four agents' replay, against the real command; and how many agents a Mac runs."""

from dataclasses import replace

from benchmarks.agent_replay import printed_bytes
from benchmarks.agents_per_mac import agents, mac_plan
from benchmarks.four_agents import Sizes, Team, array_peak, report, servers


def test_four_agents_get_their_solo_replies_from_the_cache_through_cancels_an_unload_and_a_switch(capsys):
    sizes = Sizes(system=4300, task=1500, tokens=6100, turns=5)
    with servers(sizes.context) as (server, solo):
        *answers, last = (answer for turn in Team(server, solo, sizes, seed=0).play() for answer in turn)
        sizes = printed_bytes(server.command.stderr, "Of"), array_peak(server)
    assert report([*answers, last], *sizes, process=0)

    missed = replace(answers[-1], reply=replace(answers[-1].reply, cached_tokens=0))
    assert not report([*answers, missed, replace(last, alone=[])], plan=1, arrays=2, process=10**10)
    assert capsys.readouterr().out.count("FAILED") == 4


def test_a_32_gb_mac_runs_six_agents_on_a_shared_prompt_of_32k_tokens():
    assert agents(mac_plan(32), 32768, own=900) >= 6
