"""The words that the server and the engine share: options, a request, and the events that answer it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Mode = Literal["auto", "causal", "dflash", "mtp", "spec", "diffusion"]
Acceptance = Literal["exact", "threshold"]
BackendName = Literal["auto", "reference", "metal", "cpu"]
Precision = Literal["auto", "bfloat16", "float16", "float32"]
FinishReason = Literal["stop", "length"]

MAX_LOGPROBS = 20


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


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded engine can do."""

    context: int
    vocab_size: int
    modes: tuple[Mode, ...]  # those that this model and drafter support, `auto` included
    kernels: str
    dtype: str
    device: str


@dataclass(frozen=True)
class Request:
    """One reply to generate. A setting left at None takes the model's default."""

    prompt: tuple[int, ...]
    max_tokens: int | None = None  # clamped to the room left in the context
    ignore_eos: bool = False
    thinking_off: bool = False  # the prompt has closed the reasoning, so nothing pushes towards `</think>`
    logprobs: int | None = None  # how many alternatives to report beside each token

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None  # 0 or -1: no limit
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None

    decode: Mode | None = None
    draft_width: int | None = None  # rows per verify; given, it turns adaptation off
    accept: Acceptance = "exact"
    block_size: int | None = None
    threshold: float | None = None


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities of the raw logits at one position."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), best first


@dataclass(frozen=True)
class Timings:
    """The work done for a request so far."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    cycles: int  # target passes that chose tokens after the prompt: verifies, or previews in diffusion
    draft_n: int
    draft_n_accepted: int


@dataclass(frozen=True)
class Tokens:
    """The next tokens of the reply. The last event has a `finish`; after `stop`, its last id is the stop id."""

    ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...] | None  # one per id, if the request asked
    timings: Timings
    finish: FinishReason | None = None


@dataclass(frozen=True)
class Failed:
    """The request ended with an error. No event follows."""

    message: str


Event = Tokens | Failed
