"""The text that calibration reads."""

import json

import pytest

from clover_serve.bench.quality.material import MATERIAL
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.training import calibration
from clover_serve.training.calibration import builtin_documents, read_documents, tokenize_passages
from clover_serve.util.errors import CloverError
from tests.support.stack import CLOVER

TEXT = "Grüße,\n\n    indented <|im_end|> line"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def tokens_of(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return tokenize_passages(CLOVER, read_documents([tmp_path / name]))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("windows.txt", (TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.md", TEXT.encode("utf-16")),
        ("texts.jsonl", json.dumps({"text": TEXT}).encode()),
        ("texts.JSON", json.dumps([TEXT], indent=1).encode()),
    ],
)
def test_a_text_gives_the_same_tokens_however_it_is_saved(tmp_path, name, data):
    assert tokens_of(tmp_path, name, data) == tokens_of(tmp_path, "clean.txt", TEXT.encode())


def test_a_chat_has_its_control_tokens_and_its_reply_and_a_text_has_none(tmp_path):
    [end] = Tokenizer.load(CLOVER).encode("<|im_end|>")
    [chat] = tokens_of(tmp_path, "chat.jsonl", json.dumps({"messages": CHAT}).encode())
    assert chat.count(end) == 2
    assert end not in tokens_of(tmp_path, "text.txt", TEXT.encode())[0]


def test_too_much_text_is_sampled_down_and_cut_into_passages(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_TOKENS", 5000)
    assert list(map(len, tokens_of(tmp_path, "long.txt", b"x7 " * 9000))) == [2048, 2048, 904]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("empty.txt", b" \n", "hold no text"),
        ("paper.pdf", b"%PDF-1.7", "not plain text"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        ("other.jsonl", b'{"body": "a"}', "line 1.*Plain text goes in"),
        ("large.txt", b"x" * 2000, "hold over"),
    ],
)
def test_a_faulty_file_is_refused_by_its_cause(tmp_path, monkeypatch, name, data, words):
    monkeypatch.setattr(calibration, "MOST_BYTES", 1000)
    with pytest.raises(CloverError, match=words):
        tokens_of(tmp_path, name, data)


def test_the_builtin_text_is_enough_and_is_not_what_eval_scores():
    documents = builtin_documents()
    assert sum(map(len, tokenize_passages(CLOVER, documents))) > 2 * calibration.FEW_TOKENS
    lines = [line.strip() for name in ("prose", "code") for line in MATERIAL[name].splitlines()]
    everything = repr(documents)
    assert not [line for line in lines if len(line) > 40 and line[:40] in everything]
