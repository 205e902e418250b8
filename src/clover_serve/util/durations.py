"""Lengths of time, as flags and Ollama's requests write them."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = rf"({_NUMBER}) ?({'|'.join(_UNITS)})"
_DURATION = re.compile(rf"[-+]?(?:(?:{_TERM} ?)+|{_NUMBER})")
_LONGEST = 64


def parse_duration(text: str) -> float:
    """The seconds in a duration as Go writes it, such as `1h30m`, or in a bare number. Raises ValueError."""
    text = text.strip().lower()
    if len(text) > _LONGEST or not _DURATION.fullmatch(text):
        raise ValueError('give seconds, or a duration such as "90s", "5m" or "1h30m"')
    terms = re.findall(_TERM, text) or [(text.lstrip("+-"), "s")]
    return sum(float(count) * _UNITS[unit] for count, unit in terms) * (-1.0 if text[0] == "-" else 1.0)
