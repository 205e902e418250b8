"""The penalties on trained weights, where they change words."""

import pytest

from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import Fences, ReplyTags
from clover_serve.decoding.speculative.policy import WidthPolicy
from tests.support.stack import cheap_rows, generate, load_decoders


@pytest.fixture(scope="module")
def decoders(standin_with_penalties):
    decoders = load_decoders(standin_with_penalties, dtype="auto", chunk=512, context=1024)
    decoders.policies = {"spec": WidthPolicy(cheap_rows(16), 8)}
    return decoders


@pytest.fixture(scope="module")
def tokenizer(standin):
    return Tokenizer.load(standin)


@pytest.mark.parametrize(("window", "goes_on"), [(2, True), (0, True), (64, False)])
def test_a_penalty_breaks_a_cycle_only_if_its_window_holds_the_next_word(
    decoders, tokenizer, window, goes_on
):
    prompt = tokenizer.encode("one two three " * 4 + "one two")
    reply = generate(decoders, prompt, max_tokens=6, repetition_penalty=2, repeat_last_n=window)
    assert (tokenizer.decode(reply.tokens) == " three one two" * 2) == goes_on


def test_a_fenced_block_is_copied_exactly_at_many_tokens_a_cycle(decoders, tokenizer):
    lines = (f"def scale_{i}(values):\n    return [value * {i + 2} for value in values]\n" for i in range(8))
    opening, block = "```python\n", "\n".join(lines) + "```"
    ask = f"<|im_start|>user\nRepeat this code exactly:\n{opening}{block}<|im_end|>\n<|im_start|>assistant\n{opening}"
    wanted = tokenizer.encode(block)
    tags = ReplyTags(
        False, None, None, None, Fences(tokenizer.fence_marks, tokenizer.spelling, opening.encode())
    )
    reply = generate(decoders, tokenizer.encode(ask), tags=tags, max_tokens=len(wanted))
    assert tokenizer.decode(reply.tokens) == block
    unpenalized = generate(decoders, tokenizer.encode(ask), repeat_last_n=0, max_tokens=len(wanted))
    assert reply.cycles <= unpenalized.cycles + 2
    assert len(wanted) >= 10 * reply.cycles
