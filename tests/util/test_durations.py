import pytest

from clover_serve.util.durations import parse_duration

SECONDS = {
    "90": 90,
    "1.5": 1.5,
    "10 M": 600,
    "1h30m": 5400,
    "1h 30m": 5400,
    "250ms": 0.25,
    "-1": -1,
    "-.5h": -1800,
}


def test_a_duration_is_read_as_people_and_go_write_it():
    assert {text: parse_duration(text) for text in SECONDS} == SECONDS


@pytest.mark.parametrize("text", ["", "m", "5 days", "1h30", "nan", "1e9", "1s" * 40])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="such as"):
        parse_duration(text)
