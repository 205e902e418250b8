"""The words that the server and the engine share: options, a request, and the events that answer it."""

# ruff: noqa: RUF009 (`option` makes a dataclass field, and no shared default)

import hashlib
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mode = Literal["auto", "causal", "dflash", "mtp", "spec", "diffusion"]
AcceptRule = Literal["exact", "threshold"]
BackendName = Literal["auto", "reference", "metal", "cpu"]
Precision = Literal["auto", "bfloat16", "float16", "float32"]
ControlsName = Literal["agent", "checkpoint"]
FinishReason = Literal["stop", "length"]

MAX_LOGPROBS = 20
MAX_WIDTH = 32


@dataclass(frozen=True)
class EngineOptions:
    """What to load and how to run it. Both folders are already on disk."""

    model: Path
    drafter: Path | None = None
    decode: Mode = "auto"
    kernels: BackendName = "auto"
    dtype: Precision = "auto"
    context: int | None = None  # None: the model's own limit, or as much of it as fits
    history_decay: bool = False
    wire_memory: bool = True
    disabled_kernels: tuple[str, ...] = ()  # operations that stay on `reference`
    kv_bits: int | None = None  # 8 or 4. None: keys and values keep the compute type
    memory_limit: int | None = None  # bytes. None: all that the machine can give
    disk_cache: int | None = None  # bytes to keep across restarts. None: spill for this run only. 0: no disk
    expert_cache: int | None = None  # bytes of experts to hold. None: all, if they fit
    mmproj: Path | None = None  # an imported vision tower, in place of any that the model holds
    image_tokens: int | None = None  # the most that one image may take
    controls: ControlsName | None = None  # for requests that name none. None: as suits each request
    keep_mtp: bool = False  # load the model's own MTP head even beside a DFlash drafter
    chat_template: Path | None = None  # a file, in place of the model's own template


@dataclass(frozen=True)
class ImageRules:
    """The sizes of image that a model takes."""

    token_side: int  # a token stands for a square of this many pixels
    min_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded engine can do."""

    context: int
    vocab_size: int
    modes: tuple[Mode, ...]  # those that this model and drafter support, `auto` included
    kernels: str
    dtype: str
    device: str
    images: ImageRules | None = None  # None: the model reads text only


@dataclass(frozen=True)
class EngineStats:
    """How busy the engine is, and where its memory stands."""

    running: int = 0
    queued: int = 0
    preemptions: int = 0  # since the start: how often a running request had to give its memory back
    live_bytes: int = 0  # held for running requests
    cached_bytes: int = 0  # held by the prefix cache
    budget_bytes: int = 0  # the most that those two may hold together


class ThinkingBudget(NamedTuple):
    """Once the reply has this many tokens, `end_id` is forced, unless the reply already holds it."""

    tokens: int
    end_id: int


class Fences(NamedTuple):
    """What the engine needs to find fenced code in a reply."""

    marks: tuple[int, ...]  # the tokens that hold two backticks or two tildes in a row
    spelling: Callable[[int], bytes]
    prefill: bytes = b""  # the text that the reply continues


class ReplyTags(NamedTuple):
    """The tokens that divide a reply into reasoning, answer and tool calls. None: the model has no such token."""

    thinking: bool  # the reply starts inside its reasoning
    think_end: int | None
    call_start: int | None
    call_end: int | None
    fences: Fences | None = None
    code: bool = False  # the whole reply is code, as in infill


@dataclass(frozen=True)
class Image:
    """An image at the size that the model takes. Two are equal if their pixels are."""

    rows: int  # in tokens
    columns: int
    pixels: bytes = field(repr=False, compare=False)  # RGB, line by line
    digest: bytes

    @classmethod
    def of(cls, rows: int, columns: int, pixels: bytes) -> "Image":
        return cls(rows, columns, pixels, hashlib.sha256(b"%d %d " % (rows, columns) + pixels).digest())

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return len(self.pixels)


class ImageSpan(NamedTuple):
    """An image, and where the run of placeholders that it fills starts in the prompt."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


def option(about: str, least: float = -math.inf, most: float = math.inf, default: Any = None) -> Any:
    """A field of SamplingParams, with its description for the OpenAPI document and the range that is checked."""
    return field(default=default, metadata={"about": about, "range": (least, most)})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose a reply's tokens. A field left at None takes the model's default.

    Every protocol and the Python API accept each `option` under its name here. So a new one is a line in this
    class, and the code that reads it from the sequence's `settings`.
    """

    # Each protocol spells these three in its own way.
    max_tokens: int | None = field(default=None, metadata={"range": (1, math.inf)})  # clamped to the context
    # Alternatives per token.
    logprobs: int | None = field(default=None, metadata={"range": (0, MAX_LOGPROBS)})
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, bias)

    seed: int | None = option("One seed gives one reply, whatever drafted it. -1: a random one.")
    temperature: float | None = option("0 is greedy.", 0, 100)
    top_k: int | None = option("Draw from this many of the likeliest tokens. 0 or -1: no limit.", -1)
    top_p: float | None = option("Draw from the likeliest tokens that hold this much probability.", 0, 1)
    min_p: float | None = option("Leave out tokens below this share of the best one's probability.", 0, 1)
    top_n_sigma: float | None = option(
        "Leave out tokens over this many standard deviations below the best logit. 0 or less: no limit."
    )
    presence_penalty: float | None = option("Taken from the logit of a token that the reply holds.", -2, 2)
    frequency_penalty: float | None = option("The same, for each time that the reply holds it.", -2, 2)
    repetition_penalty: float | None = option("Divides the logit of a token that the reply holds.", 1e-3, 2)
    repeat_last_n: int | None = option(
        "The penalties count only this many of the last tokens, the prompt's included. 0: none. -1: all.", -1
    )
    ignore_eos: bool = option("Go on past end tokens, to the limit.", default=False)

    decode: Mode | None = option("The decoding mode. /health lists those available.")
    draft_width: int | None = option("Rows per verify. Given, it turns adaptation off.", 1, MAX_WIDTH)
    accept: AcceptRule = option("`threshold` keeps more drafts, and changes the reply.", default="exact")
    block_size: int | None = option("Diffusion's block length.")
    threshold: float | None = option("The confidence above which diffusion fixes a token.", 0, 1)

    def with_defaults(self, defaults: "SamplingParams") -> "SamplingParams":
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


class SamplingAdvice(NamedTuple):
    """The sampling that a model's authors advise, with thinking and without."""

    thinking: SamplingParams
    not_thinking: SamplingParams


@dataclass(frozen=True)
class Request:
    """One reply for the engine to generate."""

    prompt: tuple[int, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    _: KW_ONLY
    images: tuple[ImageSpan, ...] = ()  # in order, by the rules in EngineInfo
    restore_positions: tuple[int, ...] = ()  # lengths of the prefixes that later prompts are likely to share
    progress: bool = False  # whether to send BlockProgress events
    prompt_logprobs: bool = False  # whether to score the prompt too, which no cached prefix can then shorten
    thinking_off: bool = False  # the prompt has closed the reasoning, so nothing pushes towards `</think>`
    thinking_budget: ThinkingBudget | None = None
    grammar: str | None = None  # for llguidance. It covers the whole reply, and a stop id may follow its end
    # The grammar as `Engine.compile` gave it. Else the engine's thread compiles.
    matcher: "LLMatcher | None" = None
    tags: ReplyTags | None = None  # given, the `agent` controls apply. None: the checkpoint's
    # One call's requests share it, and a place in the queue.
    group: object = field(default=None, compare=False)


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities of the raw logits at one position."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), best first


@dataclass(frozen=True)
class Timings:
    """The work done for a request so far."""

    prompt_n: int  # the prompt's tokens that were computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    cycles: int  # target passes that chose tokens after the prompt: verifies, or previews in diffusion
    draft_n: int
    draft_n_accepted: int
    cache_n: int = 0  # the prompt's tokens that came from the cache
    first_n: int = 0  # the reply's tokens that the prompt's pass chose, and so no cycle: 1, or 0 in diffusion

    @property
    def decoded_n(self) -> int:
        """The tokens that `cycles` and `predicted_ms` made. Every rate of decoding counts these."""
        return max(self.predicted_n - self.first_n, 0)


@dataclass(frozen=True)
class Tokens:
    """The next tokens of the reply. The last event has a `finish`; after `stop`, its last id is the stop id."""

    ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...] | None  # one per id, if the request asked
    timings: Timings
    finish: FinishReason | None = None
    drafted: tuple[bool, ...] = ()  # one per id: whether it was a draft that the target accepted
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in the first event, if asked: one per token but the first


@dataclass(frozen=True)
class BlockProgress:
    """The block that diffusion is filling, after a pass. Its tokens come again, in order, once it is whole."""

    ids: tuple[int | None, ...]  # None: still undecided


@dataclass(frozen=True)
class PrefillProgress:
    """How far the prompt has been read, under llama-server's names. `processed` includes the cached tokens."""

    total: int
    cache: int
    processed: int
    time_ms: float


@dataclass(frozen=True)
class Failed:
    """The request ended with an error. No event follows."""

    message: str
    bad_request: bool = False  # the fault is the request's own, so sending it again would not help


Event = Tokens | BlockProgress | PrefillProgress | Failed
