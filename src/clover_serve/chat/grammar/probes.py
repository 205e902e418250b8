"""Tries a grammar on single bytes, which needs no model, to learn how llguidance will treat it."""

import json
import random
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from clover_serve.chat.conversation import JsonObject

_BYTES = LLTokenizer("byte", slices=[])
_WALK_STEPS = 64
# A mask over a real vocabulary looks many bytes ahead, so one over bytes gets only a part of the usual fuel.
_WALK_LIMITS = LLParserLimits(step_lexer_fuel=30_000, max_items_in_row=10_000, verbose_errors=False)
TOO_SLOW = "matching it takes too long, as it does for nested repeats"


def json_grammar(schema: JsonObject) -> str:
    return f"start: %json {json.dumps(schema)}"


def compile_error(grammar: str) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, _BYTES)
    return _cause(messages[0]) if failed else None


def walk_error(grammar: str) -> str | None:
    """Why the grammar does not compile, or fails on a short random text. Repeated bytes cost the most."""
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_WALK_LIMITS)
    if matcher.is_error():
        return _cause(matcher.get_error())
    chance, byte = random.Random(0), -1
    for _ in range(_WALK_STEPS):
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            return TOO_SLOW if "too many" in matcher.get_error().lower() else "it leads to a dead end"
        if not (allowed := [byte for byte in range(256) if mask[byte]]):
            break
        if byte not in allowed or chance.random() < 0.2:
            byte = chance.choice([byte for byte in allowed if byte < 128 and byte != ord('"')] or allowed)
        matcher.consume_token(byte)
    return None


def derives(grammar: str, text: str) -> bool:
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_WALK_LIMITS)
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def _cause(message: str) -> str:
    """A message reads "at LINE(COLUMN): cause", and then quotes the numbered lines around that one."""
    cause = re.split(r"\n *\d+ \| ", message)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    if "regex parse error" in cause:  # which quotes the pattern, twice
        cause = cause.rpartition("error: ")[2]
    return " ".join(cause.split())[:200]
