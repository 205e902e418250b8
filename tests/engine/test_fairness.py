"""Long prompts and other requests do not hold each other up."""

from tests.support.engine_rig import Rig, ask, text


def test_a_steady_flow_of_short_prompts_does_not_starve_a_long_one():
    rig = Rig()
    long = rig.send(ask(text(400), 1, decode="causal"))
    rig.step()
    for seed in range(1, 11):
        rig.send(ask(text(60, seed), 1, decode="causal"))
        rig.step()
    assert long.tokens


def test_a_prompt_keeps_to_short_chunks_while_diffusion_commits_a_block():
    rig = Rig()
    stream = rig.send(ask(text(5), 40, decode="diffusion", block_size=2))
    rig.step(2)
    long = rig.send(ask(text(900, 1)))
    for _ in range(6):
        rig.step()
        assert long.job.segment.tokens.size <= rig.plan.mixed.tokens
    assert len(stream.tokens) >= 4
