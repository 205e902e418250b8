"""Perplexity on the built-in prose and code, from the log-probabilities of their tokens."""

import math
from collections.abc import Sequence
from statistics import fmean

from clover_serve.bench.prompts import source_code
from clover_serve.bench.quality.material import MATERIAL
from clover_serve.bench.quality.scorecard import Score, Scorecard, Status

# Any sound model predicts a second copy of the prose almost perfectly. Some 3,500 tokens lie between the two,
# since a wrong rope base does little harm over short distances.
REREAD = "\n".join([MATERIAL["prose"], source_code(10_000), "", MATERIAL["prose"]])
TEXTS: tuple[str, ...] = (MATERIAL["prose"], MATERIAL["code"], REREAD)
MOST_BITS_PER_BYTE = {"prose": 1.25, "code": 0.8}
MOST_WHEN_REPEATED = 1.5
LEAST_LOGPROB = -100.0  # stands for anything lower and for NaN, so that a broken model still gets a number


def add_perplexity(card: Scorecard, logprobs: Sequence[Sequence[float]], context: int | None) -> None:
    """`logprobs` has those of each of TEXTS."""
    prose, code, twice = ([x if x > LEAST_LOGPROB else LEAST_LOGPROB for x in each] for each in logprobs)
    card.perplexity = _perplexity(prose + code)
    for name, values in (("prose", prose), ("code", code)):
        bits, most = -sum(values) / math.log(2) / len(MATERIAL[name].encode()), MOST_BITS_PER_BYTE[name]
        figures = {"perplexity": _perplexity(values), "bits_per_byte": bits, "tokens": len(values)}
        result = "{perplexity:.5g}, or {bits_per_byte:.3f} bits a byte".format(**figures)
        status: Status = "ok" if bits <= most else "suspect"
        card.scores.append(Score("perplexity", name, status, result, f"<= {most} bits", figures))
    name = "prose, read again"
    if not twice or (context and len(twice) >= context):
        card.scores.append(Score("perplexity", name, "skipped", "it does not fit the context"))
        return
    again = _perplexity(twice[-len(prose) :])
    status = "ok" if again <= MOST_WHEN_REPEATED else "suspect"
    expected, figures = f"<= {MOST_WHEN_REPEATED}", {"perplexity": again, "distance": len(twice) - len(prose)}
    card.scores.append(Score("perplexity", name, status, f"{again:.5g}", expected, figures))


def _perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(-fmean(logprobs))
