"""Prompt lookup, against replies that are known."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.edit_cases import FORMS, Change, numbered, turn, whole_file
from benchmarks.edit_replay import Server, Tally, requests
from benchmarks.edit_verbatim import NoLookup
from clover_serve.bench.prompts import source_code
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.decoding.speculative.lookup import PromptLookup
from clover_serve.decoding.speculative.policy import COPY_WIDTHS

CODE = source_code(2500).rpartition("\n")[0] + '\n\n    # naïve → "größer\\n"\n' + source_code(600, seed=1)
FILE = Change("Tidy up", "core.py", CODE, CODE)
ROWS = 16


@pytest.fixture(scope="module")
def tokenizer():
    """Like Qwen's, it joins a line break to the signs before it, and a sign to the word after it."""
    words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    steps, bpe = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    split = steps.Split(tokenizers.Regex(words), "isolated")
    bpe.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False)
    bpe.train_from_iterator([form(source_code(3000, 2)) for pair in FORMS.values() for form in pair], trainer)
    return Tokenizer(bpe)


def cycles(lookup, prompt, reply, rows=ROWS):
    """How many tokens each cycle gives, if every copy is verified whole."""
    history, sizes = np.array([*prompt, *reply], dtype=np.int32), []
    copier, end = lookup.copier(history[: len(prompt)]), len(prompt) + 1
    while end < history.size:
        copier.follow(history[:end])
        drafts, size = copy.tokens if (copy := copier.copy(rows - 1)) else [], 1
        assert len(drafts) < rows
        while (
            size <= len(drafts) and end + size < history.size and drafts[size - 1] == history[end + size - 1]
        ):
            size += 1
        sizes.append(size)
        end += size
    return sizes


def played(tokenizer, each):
    return cycles(PromptLookup(tokenizer), tokenizer.encode(each.prompt), tokenizer.encode(each.reply))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_copied_at_ten_tokens_a_cycle(tokenizer, form):
    shown, written = FORMS[form]
    assert np.mean(played(tokenizer, turn(FILE, shown(CODE), written(CODE)))) >= 10


@pytest.mark.parametrize("margin", ["{:>4} ¦ ", "[{}] ", "> ", "row {};"])
def test_a_form_is_found_from_the_text_alone(tokenizer, margin):
    assert np.mean(played(tokenizer, turn(FILE, numbered(margin)(CODE), CODE))) >= 10


def test_a_copy_resumes_straight_after_a_changed_word(tokenizer):
    before, _, after = CODE.rpartition(" table")
    listing = numbered("{}: ")(CODE)
    same, changed = (
        played(tokenizer, turn(FILE, listing, reply)) for reply in (CODE, f"{before} frame{after}")
    )
    assert len(changed) <= len(same) + 1


def test_a_copy_resumes_after_an_insertion_where_it_left_off(tokenizer):
    """Every line starts alike, so the latest match would be the wrong one."""
    rng = random.Random(0)
    lines = [f"    kept = {rng.random()}\n" for _ in range(30)]
    inserted = "    yield table\n"
    listing, reply = numbered("{}\t")("".join(lines)), "".join([*lines[:10], inserted, *lines[10:]])
    same, longer = (played(tokenizer, turn(FILE, listing, each)) for each in ("".join(lines), reply))
    assert len(longer) <= len(same) + len(tokenizer.encode(inserted)) + 2


def test_a_patch_is_copied_through_its_changes_of_marker(tokenizer):
    """Each change of marker is one wrong guess, and costs no more than that cycle."""
    rng = random.Random(0)
    lines = [f"    kept = {rng.random()}\n" for _ in range(40)]
    listing = numbered("{}: ")("".join(lines))

    def patch(markers):
        reply = "".join(marker + line for marker, line in zip(markers, lines, strict=True))
        return len(played(tokenizer, turn(FILE, listing, reply)))

    markers = " " * 4 + "--  " * 9
    assert patch(markers) <= patch(" " * 40) + sum(a != b for a, b in pairwise(markers))


def test_the_policy_turns_copies_into_speed_beside_a_drafter(tokenizer):
    """On the replay's clock, with the host a cycle behind the device."""
    [request] = requests([whole_file(replace(FILE, after=CODE.replace("limit", "most")))], tokenizer)
    alone, copying = Tally(), Tally()
    Server(NoLookup(), 8).serve(*request, tokenizer, alone)
    Server(PromptLookup(tokenizer), COPY_WIDTHS[-1]).serve(*request, tokenizer, copying)
    assert copying.seconds < alone.seconds / 1.2


def test_lookup_learns_where_copies_end():
    """The same ten tokens open each call, and what follows them is new each time."""
    rng, lookup, opening = random.Random(0), PromptLookup(), list(range(10))
    calls = [token for _ in range(12) for token in (*opening, *rng.sample(range(100, 9000), 20))]

    def chance():
        copier = lookup.copier(np.array(calls, dtype=np.int32))
        copier.follow(np.array(calls + opening, dtype=np.int32))
        return copier.copy(ROWS - 1).rates[0]

    before = chance()
    cycles(lookup, [9999], calls)
    assert chance() < 0.25 < 0.6 < before


def test_a_follow_up_copies_from_its_own_history_whatever_came_before():
    rng, lookup = random.Random(0), PromptLookup()
    shared, first, second = (rng.sample(range(50_000), size) for size in (5000, 200, 200))
    cycles(lookup, shared + first, shared[100:400])
    for source in (shared[100:400], second):
        assert np.mean(cycles(lookup, shared + second, source)) > 12
    assert max(cycles(lookup, shared + second, first)) == 1


def test_a_follow_up_indexes_only_its_new_tokens(tokenizer, monkeypatch):
    lookup, prompt = PromptLookup(tokenizer), np.array(tokenizer.encode(CODE * 5), dtype=np.int32)
    lookup.copier(prompt[:-40])
    lookup.copier(prompt[::-1][:50])  # a side request
    decoded, decode = [], lookup._spellings.decode
    monkeypatch.setattr(lookup._spellings, "decode", lambda tokens: decoded.extend(tokens) or decode(tokens))
    lookup.copier(prompt)
    assert decoded == prompt[-40:].tolist()


PIECES = [
    "\n",
    "\r\n",
    "\r",
    "\\n",
    "\\",
    '"',
    ': "',
    "\t",
    " ",
    "    ",
    "-",
    "+",
    "12",
    ":",
    "(",
    "é",
    "kept",
    "%d",
]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=40), st.sampled_from(list(FORMS)), st.randoms())
def test_any_text_gives_drafts_that_can_be_verified(tokenizer, pieces, form, rng):
    shown, written = FORMS[form]
    text = "".join(pieces) * 3
    reply = tokenizer.encode(written(text))
    reply.insert(rng.randrange(len(reply)), rng.randrange(256))  # perhaps half of a character
    assert sum(cycles(PromptLookup(tokenizer), tokenizer.encode(shown(text)), reply)) == len(reply) - 1
