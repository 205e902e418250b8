"""The prompt and the parser for filling in the middle."""

import gzip
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.chat.infill import Infill, InfillParser, SourceFile, infill_prompt
from clover_serve.chat.tokenizer import Tokenizer
from tests.support.infill import INFILL_TOKENIZER
from tests.support.paths import shared

FILES = [SourceFile("a.py", "A = 1\n"), SourceFile("b.py", "B = 2\n")]


def tokens_of(gap, room=None, tokenizer=INFILL_TOKENIZER):
    return infill_prompt(gap, tokenizer, 4096, room)[0].tokens


def test_the_prompt_is_llama_servers_and_its_texts_stay_text():
    tokens = tokens_of(Infill("x = <|fim_suffix|>", "<|im_end|>\n", FILES))
    assert INFILL_TOKENIZER.decode(tokens) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>b.py\nB = 2\n<|file_sep|>filename\n"
        "<|fim_prefix|>x = <|fim_suffix|><|fim_suffix|><|im_end|>\n<|fim_middle|>"
    )
    assert sum(map(INFILL_TOKENIZER.is_control, tokens)) == 7


def test_with_the_real_tokenizer_every_keystroke_keeps_the_last_restore_position():
    packed = shared("real/qwen3.6/tokenizer.json.gz").read_bytes()
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_buffer(gzip.decompress(packed)))
    assert tokens_of(Infill("", "\n"), tokenizer=tokenizer) == (248060, 248062, 198, 248061)
    typed = "import os\n\ndef f(x):\n    if x:\n\n        return 'é'\n  \n"
    prompts = [
        infill_prompt(Infill(typed[:end], "\n", FILES), tokenizer, 4096, None)[0] for end in range(len(typed))
    ]
    for before, after in pairwise(prompts):
        kept = before.restore_positions[-1]
        assert after.tokens[:kept] == before.tokens[:kept] and len(before.tokens) - kept < 14


@given(st.integers(60, 400), st.integers(0, 150), st.integers(0, 150))
def test_a_cut_prompt_fits_and_keeps_the_text_at_the_cursor(room, before, after):
    tokens = tokens_of(Infill("x\n" * before + "A", "B" + "y\n" * after, FILES * 4), room)
    assert len(tokens) <= room and "A<|fim_suffix|>B" in INFILL_TOKENIZER.decode(tokens)


def read(pieces, **rules):
    parser, deltas = InfillParser(Infill("", "", **rules)), []
    for piece in pieces:
        deltas += [] if parser.ending else parser.add(piece)
    deltas += [] if parser.ending else parser.finish(cut=True)
    return "".join(delta.text for delta in deltas), parser.ending


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n  b\n\n\t\tc\n d\n  e", ("a\n  b\n\n\t\tc", "stop")),
        ("a\n  b<|file_sep|>c", ("a\n  b", "stop")),
        ("a\n  b\n ", ("a\n  b\n ", "length")),
    ],
)
def test_an_insertion_ends_with_its_block_or_its_file(text, expected):
    assert read([text], least_indent=2) == expected


@given(st.lists(st.sampled_from(["a", " ", "\n", "\r\n", "\t", "<", "<|fim_pad|>"])), st.integers(0, 3))
def test_an_insertion_is_the_same_however_it_arrives(pieces, indent):
    assert read("".join(pieces), least_indent=indent) == read(["".join(pieces)], least_indent=indent)


def test_once_the_time_is_up_the_next_line_break_ends_it(monkeypatch):
    monkeypatch.setattr("clover_serve.chat.infill.time", SimpleNamespace(monotonic=count(1).__next__))
    assert read(["a\n", "b\n", "c", "d", "e\nf", "g"], seconds=1.5) == ("a\nb\ncde", "length")
