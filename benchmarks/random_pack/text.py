"""The pack's tokenizer and chat template: the real ones, or stand-ins with the same special ids."""

import gzip
import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from . import plan
from .folders import write_json

MASK_TEXT = "<|mask|>"
CONTROL_TOKENS = {plan.END_OF_TEXT: "<|endoftext|>", 248045: "<|im_start|>", plan.IM_END: "<|im_end|>"}
PRINTED_TOKENS = {
    248058: "<tool_call>",
    248059: "</tool_call>",
    248066: "<tool_response>",
    248067: "</tool_response>",
    248068: "<think>",
    plan.THINK_END: "</think>",
}
CHATML = r"""{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|im_start|>assistant\n<think>\n' -}}
{%- if enable_thinking is defined and not enable_thinking -%}{{- '\n</think>\n\n' -}}{%- endif -%}
{%- endif -%}
"""


def read_tokenizer(path: Path) -> plan.Config:
    """Clover's or Qwen3.6's tokenizer.json, gzipped or not, or the folder that holds it."""
    if path.is_dir():
        plain = path / "tokenizer.json"
        path = plain if plain.exists() else path / "tokenizer.json.gz"
    data = path.read_bytes()
    return with_mask_token(json.loads(gzip.decompress(data) if path.suffix == ".gz" else data))


def stand_in_tokenizer() -> plan.Config:
    """Encodes a byte at a time, pairs of spaces aside. Every other id decodes to a made-up word."""
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ("Ġ" + "".join(parts) for parts in itertools.product(syllables, repeat=3))
    texts = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), ["ĠĠ"], words)
    named = CONTROL_TOKENS | PRINTED_TOKENS
    vocab = {named.get(token) or next(texts): token for token in range(max(named) + 1)}
    tokenizer = Tokenizer(models.BPE(vocab, [("Ġ", "Ġ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    added = [_added_token(token, text, special=token in CONTROL_TOKENS) for token, text in named.items()]
    return with_mask_token(json.loads(tokenizer.to_str()) | {"added_tokens": added})


def with_mask_token(tokenizer: plan.Config) -> plan.Config:
    """As Clover does: an ordinary entry becomes the mask, and no merge makes or uses the old text."""
    model = tokenizer["model"]
    old = next((text for text, token in model["vocab"].items() if token == plan.MASK), None)
    if old is None:
        raise ValueError(f"the tokenizer has no id {plan.MASK}, so it is neither Clover's nor Qwen3.6's")
    vocab = {MASK_TEXT if text == old else text: token for text, token in model["vocab"].items()}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [[left, right] for left, right in pairs if old not in (left, right, left + right)]
    added = [entry for entry in tokenizer["added_tokens"] if entry["id"] != plan.MASK]
    return tokenizer | {
        "model": model | {"vocab": vocab, "merges": merges},
        "added_tokens": [_added_token(plan.MASK, MASK_TEXT, special=True), *added],
    }


def write_text_files(folder: Path, tokenizer: plan.Config, template: str) -> None:
    added = {
        entry["id"]: {k: v for k, v in entry.items() if k != "id"} for entry in tokenizer["added_tokens"]
    }
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "model_max_length": 131072,
        "eos_token": CONTROL_TOKENS[plan.IM_END],
        "pad_token": CONTROL_TOKENS[plan.END_OF_TEXT],
        "unk_token": None,
        "mask_token": MASK_TEXT,
        "added_tokens_decoder": added,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", config)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _added_token(token: int, text: str, special: bool) -> plan.Config:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": text, **flags, "special": special}
