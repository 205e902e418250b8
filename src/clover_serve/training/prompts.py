"""From conversations to tokenized prompts, split into a training set and a held-out set."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.frontend.loading import load_template
from clover_serve.util.errors import CloverError, RequestError
from .data import PromptEntry
from .teacher import Example

log = logging.getLogger(__name__)

FEW_PROMPTS = 50
LEAST_HELD_OUT, MOST_HELD_OUT = 4, 48


class Split(NamedTuple):
    """The prompts to train on, and those that only measure the result."""

    training: list[Example]
    held_out: list[Example]


def encode(model: Path, entries: Sequence[PromptEntry], context: int) -> dict[Example, str]:
    """As the server would render them, each once, with its place. One that fills the context is left out."""
    if (template := load_template(model, Tokenizer.load(model))) is None:
        raise CloverError(
            f"{model} has no chat template. Copy chat_template.jinja from the model's repository."
        )
    examples = {}
    for conversation, place in entries:
        try:
            prompt = template.encode(conversation)
        except RequestError as error:
            raise CloverError(f"{place}: {str(error).rstrip('.')}. Mend the line, or remove it.") from None
        if (size := len(prompt.tokens)) + 2 <= context:
            examples[Example(prompt.tokens, thinking_off=not prompt.thinking)] = place
        else:
            log.warning("Leaving out %s: its %d tokens fill the context of %d.", place, size, context)
    return examples


def check_room(places: dict[Example, str], context: int) -> None:
    """Memory may allow less than the model's own context, which is known only once it is loaded."""
    for example, place in places.items():
        if len(example.prompt) >= context:
            raise CloverError(
                f"{place}: it has {len(example.prompt)} tokens, and memory holds {context}. Shorten or remove it."
            )


def split(examples: Iterable[Example]) -> Split:
    """Repeats count once, or one could be on both sides. The order of the data makes no difference."""
    ordered = sorted(
        set(examples), key=lambda example: hashlib.sha256(repr(example.prompt).encode()).digest()
    )
    if (count := len(ordered)) < 2:
        raise CloverError(
            f"Tuning needs at least 2 different prompts, and the data has {count}. Give a few hundred, or no --data."
        )
    if count < FEW_PROMPTS:
        log.warning("%d prompts teach little, and measure roughly. A few hundred do better.", count)
    held_out = min(max(count // 8, LEAST_HELD_OUT), count // 2, MOST_HELD_OUT)
    return Split(ordered[held_out:], ordered[:held_out])
