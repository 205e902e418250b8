"""Tries a grammar on single bytes, which needs no model, and an answer on its schema.

This is also the program of the child process in probes.py. So that it starts quickly, it imports nothing of ours.
"""

import json
import random
import re
import signal
import sys
import time
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

NO_FORCING = '%llguidance {"no_forcing": true}'
"""Before each mask, llguidance pushes all the bytes that a grammar dictates, in a loop with no limit. A greedy
terminal can dictate them for ever, as `/a+/ "a"` does, so every grammar with a client's terminal turns that off."""

TOO_SLOW = "matching it takes too long, as it does for nested repeats"
NO_TEXT = "no text fits it"
DEAD_END = "it leads to a dead end. A terminal takes all the text that it can, even what the next one needs"

_BYTES = LLTokenizer("byte", slices=[])
# In bytes. A grammar that cannot afford these is too slow, while a longer walk may be left early.
SHORT_WALK = 64
_WALK_SECONDS = 0.3  # of the processor
_WALKS = 3
# A mask over a real vocabulary looks many bytes ahead, so one over bytes gets only a part of the usual fuel.
_WALK_LIMITS = LLParserLimits(
    step_lexer_fuel=30_000, max_items_in_row=10_000, precompute_large_lexemes=False, verbose_errors=False
)
_TEXT_LIMITS = LLParserLimits(
    step_lexer_fuel=2_000_000, max_items_in_row=10_000, precompute_large_lexemes=False
)


def try_grammar(grammar: str, steps: int) -> str | None:
    """Why the grammar does not compile, or fails on random texts of that many bytes.

    A dead end counts only if every text meets one. Otherwise a reply may well avoid it.
    """
    for seed in range(_WALKS):
        matcher = _matcher(grammar, _WALK_LIMITS)
        if matcher.is_error():
            return _cause(matcher.get_error())
        if (error := _walk(matcher, random.Random(seed), steps, len(grammar))) != DEAD_END:
            break
    return error


def try_answer(schema: dict[str, Any], answer: str | None, formats: bool) -> str | None:
    """Why the schema cannot be read, or the answer does not fit it. No other document is fetched."""
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(schema, validate_formats=formats, offline=True)
        if answer is not None:
            validator.validate(json.loads(answer, parse_float=Decimal))
    except jsonschema_rs.ValidationError as error:
        place = "/".join(["#", *map(str, error.instance_path)])
        return f"at {place:.200}, {error.message:.300}"
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        return f"{error!s:.300}"
    return None


def derives(grammar: str, text: str) -> bool:
    """Whether a grammar that has passed its trial takes the text."""
    matcher = _matcher(grammar, _TEXT_LIMITS)
    matcher.compute_bitmask()  # until its first mask, a matcher has no limit on its work
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def _matcher(grammar: str, limits: LLParserLimits) -> LLMatcher:
    return LLMatcher(_BYTES, f"{grammar}\n{NO_FORCING}", log_level=0, limits=limits)


def _walk(matcher: LLMatcher, chance: random.Random, steps: int, grammar_bytes: int) -> str | None:
    """Follow the grammar at random, mostly with repeated bytes, which cost the most."""
    byte, could_end, dictated = -1, False, 0
    deadline = time.thread_time() + _WALK_SECONDS
    for step in range(steps):
        could_end = could_end or matcher.is_accepting()
        mask = matcher.compute_logit_bias()
        if time.thread_time() > deadline or "too many" in matcher.get_error().lower():
            return TOO_SLOW if step < SHORT_WALK else None
        if matcher.is_error() or not (allowed := [byte for byte in range(256) if mask[byte]]):
            return None if could_end else DEAD_END if step else NO_TEXT
        dictated = dictated + 1 if len(allowed) == 1 else 0
        if byte not in allowed or chance.random() < 0.2:
            byte = chance.choice([byte for byte in allowed if byte < 128 and byte != ord('"')] or allowed)
        matcher.consume_token(byte)
    # More text has been dictated than the grammar could spell out, so a terminal is taking it without end.
    return DEAD_END if dictated > max(steps // 2, SHORT_WALK, grammar_bytes) and not could_end else None


def _cause(message: str) -> str:
    """A message reads "at LINE(COLUMN): cause", and then quotes the numbered lines around that one."""
    cause = re.split(r"\n *\d+ \| ", message)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    if "regex parse error" in cause:  # which quotes the pattern, twice
        cause = cause.rpartition("error: ")[2]
    return NO_TEXT if "unsatisfiable" in cause.lower()[:20] else " ".join(cause.split())[:200]


def _serve() -> None:
    """Answer each line of JSON with another. A trial that overruns its seconds ends the process."""
    for line in sys.stdin:
        seconds, trial, arguments = json.loads(line)
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        found = (try_grammar if trial == "try_grammar" else try_answer)(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([found, time.process_time() - start]), flush=True)


if __name__ == "__main__":
    _serve()
