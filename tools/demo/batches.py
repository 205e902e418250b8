"""Turns exchanges into batches for both pathways: causal rows, then blocks for the preview pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch

from clover_serve.chat.conversation import Conversation
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from . import tasks
from .vocabulary import END, MASK, START, TEMPLATE, Vocabulary

IGNORED = -100
BLOCKS = {(1, 32): 2, (1, 16): 8, (2, 8): 12, (3, 4): 2, (4, 2): 1}
POLISHING_BLOCKS = {(1, 32): 1, (1, 16): 2, (3, 8): 20, (3, 4): 1, (4, 2): 1}
"""How often a batch has each (count, size) of blocks."""

RECITED = ("identity", "other")
RECITED_TOKENS = 7
"""These replies never vary, so many are cut short: only their start takes a decision."""

POOL = 512
LONGEST = 144
MOST_REPEATS = 500


@dataclass(frozen=True)
class TokenizedExchange:
    """One exchange as tokens."""

    task: str
    tokens: list[int]  # the prompt and the whole reply
    prompt: int  # its length
    rows: int  # how many tokens the causal pass sees


@dataclass(frozen=True)
class DemoBatch:
    """The inputs and targets of one training pass over both pathways."""

    tasks: list[str]
    tokens: torch.Tensor  # [batch, rows + blocks * size]
    targets: torch.Tensor  # the same
    positions: torch.Tensor  # the same
    bias: torch.Tensor  # [batch, all rows, all rows]: added to attention's scores
    starts: torch.Tensor  # [batch, blocks]: how many causal rows each block follows
    rows: int
    size: int


class Batcher:
    """Draws batches. While `polishing`, it favours the default block size, and recites more replies in full."""

    def __init__(self, vocabulary: Vocabulary, rng: Random, polishing: bool = False) -> None:
        self.rng = rng
        self.blocks, self.cut_share = (POLISHING_BLOCKS, 0.45) if polishing else (BLOCKS, 0.85)
        self.template = ChatTemplate(TEMPLATE.read_text(), Tokenizer(vocabulary.tokenizer))
        self.start, self.end, self.mask, self.user, self.tools, self.result = (
            vocabulary.id(token) for token in (START, END, MASK, "user", "tools", "<tool_response>")
        )

    def sample(self, exchange: tasks.Exchange) -> TokenizedExchange:
        whole = Conversation((*exchange.messages, exchange.reply), exchange.tools)
        tokens = list(self.template.encode(whole).tokens)
        *_, opening, _ = (index for index, token in enumerate(tokens) if token == self.start)
        tokens = tokens[: tokens.index(self.end, opening) + 1]
        prompt = opening + (5 if exchange.thinking else 7)
        cut = exchange.task in RECITED and self.rng.random() < self.cut_share
        return TokenizedExchange(
            exchange.task, tokens, prompt, prompt + RECITED_TOKENS if cut else len(tokens) - 1
        )

    def batches(self, exchanges: list[tasks.Exchange], rows: int, previews: bool) -> Iterator[DemoBatch]:
        """Batches of about `rows` rows, each of samples that are about as long as each other."""
        groups: list[list[TokenizedExchange]] = [[]]
        for sample in sorted(map(self.sample, exchanges), key=lambda sample: sample.rows):
            if sample.rows <= LONGEST:
                if (len(groups[-1]) + 1) * sample.rows > rows:
                    groups.append([])
                groups[-1].append(sample)
        self.rng.shuffle(groups)
        for group in groups:
            [shape] = self.rng.choices(list(self.blocks), list(self.blocks.values()))
            yield self.batch(group, *(shape if previews else (0, 1)))

    def batch(self, samples: list[TokenizedExchange], blocks: int, size: int) -> DemoBatch:
        rows = max(sample.rows for sample in samples)
        tokens, targets, starts = [], [], []
        for sample in samples:
            padding = rows - sample.rows
            tokens.append(sample.tokens[: sample.rows] + [self.end] * padding)
            reply = sample.tokens[sample.prompt : sample.rows + 1]
            targets.append([IGNORED] * (sample.prompt - 1) + reply + [IGNORED] * padding)
            starts.append([self.block_start(sample, size) for _ in range(blocks)])
            for start in starts[-1]:
                truth = (sample.tokens[start:] + [self.end] * size)[:size]
                hidden = self.hidden_rows(size)
                tokens[-1] += [
                    self.mask if hide else token for token, hide in zip(truth, hidden, strict=True)
                ]
                targets[-1] += [token if hide else IGNORED for token, hide in zip(truth, hidden, strict=True)]

        first = torch.tensor(starts, dtype=torch.long)
        places = layout(first, rows, size)
        gap, crowd = self.distances(samples, places)
        bias = crowd.masked_fill(~visible(first, rows, size), -math.inf)
        names = [sample.task for sample in samples]
        return DemoBatch(
            names, torch.tensor(tokens), torch.tensor(targets), places + gap, bias, first, rows, size
        )

    def block_start(self, sample: TokenizedExchange, size: int) -> int:
        """Diffusion's blocks start at multiples of their size, and a speculative one anywhere."""
        return self.rng.randrange(sample.prompt, sample.rows + 1, size if self.rng.random() < 0.3 else 1)

    def hidden_rows(self, size: int) -> list[bool]:
        """A block as speculation sees it, or as diffusion does: fresh, or part filled, mostly from the left."""
        kind, rng = self.rng.random(), self.rng
        if kind < 0.55:
            return [row > 0 or kind < 0.2 for row in range(size)]
        known, share = rng.randrange(size - 1), rng.random() ** 2
        return [row == known or (row > known and rng.random() > share) for row in range(size)]

    def distances(
        self, samples: list[TokenizedExchange], places: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stand in for a long prompt: move an early part far back, and weigh it as if it were said many times.

        Returns what to add to the positions, and to attention's scores.
        """
        plans = torch.tensor([self.distance(sample) for sample in samples])
        tools_end, cut, repeats, gap = plans.T[..., None]
        later = places >= cut
        crowded = (places >= tools_end) & ~later
        return later * gap.long(), (later[:, :, None] & crowded[:, None, :]) * repeats.log()[..., None]

    def distance(self, sample: TokenizedExchange) -> tuple[float, float, float, float]:
        tokens, rng = sample.tokens, self.rng
        tools_end = tokens.index(self.end) if tokens[1] == self.tools else 0
        turns = [
            index
            for index in range(sample.prompt - 3)
            if tokens[index : index + 2] == [self.start, self.user] and tokens[index + 3] != self.result
        ]
        cut = rng.choice([index for index in turns if index] or [0])
        if sample.task == "other" and sample.prompt - turns[-1] > 24 and rng.random() < 0.5:
            cut = turns[-1] + rng.randint(6, 12)
        repeats = MOST_REPEATS ** rng.random() if rng.random() < 0.5 else 1
        return tools_end, cut, repeats, (repeats - 1) * 60 * rng.random() ** 2


def layout(starts: torch.Tensor, rows: int, size: int) -> torch.Tensor:
    """[batch, all rows]: where each row stands in its sequence."""
    blocks = (starts[..., None] + torch.arange(size)).flatten(1)
    return torch.cat([torch.arange(rows).expand(len(starts), -1), blocks], dim=1)


def visible(starts: torch.Tensor, rows: int, size: int) -> torch.Tensor:
    """[batch, all rows, all rows]: a causal row sees those up to itself, and a block its history and itself."""
    index = torch.arange(rows + starts.shape[1] * size)
    ends = torch.cat([(index[:rows] + 1).expand(len(starts), -1), starts.repeat_interleave(size, 1)], dim=1)
    block = (index - rows).div(size, rounding_mode="floor")
    return (index < ends[..., None]) | ((block[:, None] == block) & (block >= 0))
