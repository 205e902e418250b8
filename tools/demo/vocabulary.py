"""The toy's tokenizer: a token for each spelling of a word that it knows, and bytes for all other text."""

import string
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from . import tasks, words

TEMPLATE = Path(__file__).with_name("chat_template.jinja")

END_OF_TEXT, START, END, MASK = SPECIAL = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"
MARKUP = "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"
WHOLE = "<function=", "</function>", "<parameter=", "</parameter>", "\n\n"
PIECES = "|".join([*WHOLE, " ?[A-Z]?[a-z]+", r" ?\S", r"\s"])
SPACE, NEWLINE = "Ġ", "Ċ"  # as byte-level BPE spells them

FORMS = 4
"""A word is spelt with or without a space before it, and with or without a capital."""


@dataclass(frozen=True)
class Vocabulary:
    """The tokens. Each is a stem in a form, and both have a vector, so all spellings of a word learn as one."""

    tokenizer: Tokenizer
    stems: list[str]
    stem_of: list[int]  # by token id
    form_of: list[int]

    def id(self, token: str) -> int:
        return int(self.tokenizer.token_to_id(token))


def build_vocabulary() -> Vocabulary:
    visible = string.ascii_letters + string.digits + string.punctuation
    texts = [*SPECIAL, *MARKUP, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    texts += [SPACE + character for character in visible] + [text.replace("\n", NEWLINE) for text in WHOLE]
    texts += [
        space + w for word in [*tasks.KNOWN_LIST, "tools"] for w in spellings(word) for space in (SPACE, "")
    ]
    texts += [f"<|spare_{n}|>" for n in range(-len(texts) % 64)]  # the kernels read rows in eights

    # A piece that is in the vocabulary is taken whole. Any other falls apart into bytes.
    ids = {text: index for index, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(ids, [(SPACE, character) for character in visible], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])

    parts = [stem_and_form(text) for text in texts]
    stems = sorted({stem for stem, _ in parts})
    index = {stem: n for n, stem in enumerate(stems)}
    return Vocabulary(tokenizer, stems, [index[stem] for stem, _ in parts], [form for _, form in parts])


def spellings(word: str) -> tuple[str, str]:
    return word, word.capitalize()


def stem_and_form(text: str) -> tuple[str, int]:
    if text.startswith("<|spare"):
        return END_OF_TEXT, 1
    bare = text.removeprefix(SPACE) or text
    capital = bare[0] in string.ascii_uppercase
    return (bare.lower() if capital else bare), (bare != text) + 2 * capital


def places_in_order(stems: list[str]) -> dict[int, float]:
    """For each stem that the toy sorts, its place in the alphabet, from 0 to 1."""
    return {stems.index(word): n / (len(words.SORTABLE) - 1) for n, word in enumerate(words.SORTABLE)}
