"""A request's settings, checked, and completed from the model's generation_config.json."""

import math
import secrets
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from clover_serve.core import MAX_LOGPROBS, ImageSpan, ReplyTags, Request, ThinkingBudget
from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import RequestError, too_long
from clover_serve.util.json_fields import JsonFields

T = TypeVar("T")

MOST_BIAS = 100
LOWEST_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: dividing logits by less could overflow."""

QWEN_TOP_K, QWEN_TOP_P = 20, 0.95
"""Qwen's filters. Clover names none, and without any its long replies turn to junk."""

LONG_LIMIT = 4096
"""From this limit on, the `agent` controls close the reasoning in time to leave room for an answer."""
LEAST_ANSWER = 1024


class Penalties(NamedTuple):
    """What a token loses for having been used. The defaults change nothing."""

    presence: float = 0
    frequency: float = 0
    repetition: float = 1


NO_PENALTIES = Penalties()


class Ramp(NamedTuple):
    """A bonus that grows from nothing at reply position `start` to its full size `window` positions later."""

    bonus: float
    start: int
    window: int


@dataclass(frozen=True)
class GenerationConfig:
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalties: Penalties
    ending: Ramp  # for the stop and pad ids
    think_end: Ramp
    stop_ids: frozenset[int]
    ending_ids: frozenset[int]
    think_end_id: int | None

    @classmethod
    def read(cls, fields: JsonFields, config: TargetConfig) -> "GenerationConfig":
        # Clover's config.json names one stop id, and it is not the one that ends a turn.
        stop_ids = frozenset(fields.integers("eos_token_id", config.vocabulary) or config.stop_ids)
        think_end_ids = fields.integers("dllm_think_end_token_id", config.vocabulary)
        think_end = Ramp(
            fields.number("dllm_think_end_bias", 0),
            fields.integer("dllm_think_end_start", 4096, least=0),
            fields.integer("dllm_think_end_window", 4096),
        )
        fields.require(len(think_end_ids) == 1 or not think_end.bonus, "dllm_think_end_token_id", "one token")
        return cls(
            max_tokens=None if fields.get("max_new_tokens") is None else fields.integer("max_new_tokens"),
            temperature=fields.number("temperature", 1, most=100) if fields.flag("do_sample", False) else 0,
            top_k=fields.integer("top_k", 0, least=-1),
            top_p=fields.number("top_p", 1, most=1),
            min_p=fields.number("min_p", 0, most=1),
            penalties=Penalties(
                fields.number("presence_penalty", 0, least=-2, most=2),
                fields.number("frequency_penalty", 0, least=-2, most=2),
                fields.number("repetition_penalty", 1, least=1e-3, most=2),
            ),
            ending=Ramp(
                fields.number("dllm_length_penalty", 0),
                fields.integer("dllm_length_penalty_start", 8192, least=0),
                fields.integer("dllm_length_penalty_window", 8192),
            ),
            think_end=think_end,
            stop_ids=stop_ids,
            ending_ids=stop_ids.union(fields.integers("pad_token_id", config.vocabulary)),
            think_end_id=think_end_ids[0] if think_end_ids else None,
        )


@dataclass(frozen=True)
class ResolvedParams:
    prompt: tuple[int, ...]
    images: tuple[ImageSpan, ...]
    max_tokens: int
    stop_ids: frozenset[int]
    logprobs: int | None
    seed: int
    temperature: float  # 0: greedy
    top_k: int  # 0: no limit
    top_p: float
    min_p: float
    penalties: Penalties
    own_penalties: Penalties  # those of them that the request set
    default_penalties: Penalties  # and the rest, which are the model's
    tags: ReplyTags | None
    ending: Ramp
    think_end: Ramp
    logit_bias: tuple[tuple[int, float], ...]
    grammar: str | None
    thinking_budget: ThinkingBudget | None

    @classmethod
    def resolve(
        cls, request: Request, defaults: GenerationConfig, vocabulary: int, context: int
    ) -> "ResolvedParams":
        check_prompt(request.prompt, vocabulary, context)
        for token, bias in request.logit_bias:
            within("logit_bias", token, None, 0, vocabulary - 1)
            within("logit_bias", bias, None, -math.inf, MOST_BIAS)
        if budget := request.thinking_budget:
            within("thinking_budget", budget.tokens, None, 0, math.inf)
            within("thinking_budget", budget.end_id, None, 0, vocabulary - 1)
        room = context - len(request.prompt)
        limit = within("max_tokens", request.max_tokens, defaults.max_tokens or room, 1, math.inf)
        if request.tags and limit >= LONG_LIMIT:
            budget = leaving_room(budget, request.tags, min(limit, room))
        if request.tags and is_unfiltered(request, defaults):
            defaults = replace(defaults, top_k=QWEN_TOP_K, top_p=QWEN_TOP_P)
        asked = (
            within("presence_penalty", request.presence_penalty, None, -2, 2),
            within("frequency_penalty", request.frequency_penalty, None, -2, 2),
            within("repetition_penalty", request.repetition_penalty, None, 1e-3, 2),
        )
        own = {name: value for name, value in zip(Penalties._fields, asked, strict=True) if value is not None}
        top_k = within("top_k", request.top_k, defaults.top_k, -1, math.inf)
        temperature = within("temperature", request.temperature, defaults.temperature, 0, 100)
        closed = defaults.think_end_id in request.prompt[-2:]  # a raw prompt that ends in "</think>\n\n"
        thinking = request.tags.thinking if request.tags else not (request.thinking_off or closed)
        return cls(
            prompt=request.prompt,
            images=request.images,
            max_tokens=min(limit, room),
            stop_ids=frozenset() if request.ignore_eos else defaults.stop_ids,
            logprobs=within("logprobs", request.logprobs, None, 0, MAX_LOGPROBS),
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            temperature=0 if top_k == 1 or temperature < LOWEST_TEMPERATURE else temperature,
            top_k=top_k if 0 < top_k < vocabulary else 0,
            top_p=within("top_p", request.top_p, defaults.top_p, 0, 1),
            min_p=within("min_p", request.min_p, defaults.min_p, 0, 1),
            penalties=defaults.penalties._replace(**own),
            own_penalties=Penalties(**own),
            default_penalties=defaults.penalties._replace(
                **{name: getattr(NO_PENALTIES, name) for name in own}
            ),
            tags=request.tags,
            ending=defaults.ending._replace(bonus=0) if request.ignore_eos else defaults.ending,
            think_end=defaults.think_end if thinking else defaults.think_end._replace(bonus=0),
            logit_bias=request.logit_bias,
            grammar=request.grammar,
            thinking_budget=budget,
        )


def is_unfiltered(request: Request, defaults: GenerationConfig) -> bool:
    """A request that names a filter has chosen, even if it chose to let everything through."""
    unnamed = request.top_k is None and request.top_p is None and request.min_p is None
    return unnamed and defaults.top_k <= 0 and defaults.top_p == 1 and defaults.min_p == 0


def leaving_room(budget: ThinkingBudget | None, tags: ReplyTags, limit: int) -> ThinkingBudget | None:
    """A budget that keeps a quarter of the limit for the answer, unless the request's own leaves enough."""
    if not tags.thinking or tags.think_end is None:
        return budget
    most = limit * 3 // 4
    if budget and budget.tokens <= max(most, limit - LEAST_ANSWER):
        return budget
    return ThinkingBudget(most, tags.think_end)


def check_prompt(prompt: tuple[int, ...], vocabulary: int, context: int) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.", param="prompt")
    if len(prompt) >= context:
        raise too_long(len(prompt), context - 1 if len(prompt) == context else context)
    if min(prompt) < 0 or max(prompt) >= vocabulary:
        raise RequestError(f"Token ids must be from 0 to {vocabulary - 1}.", param="prompt")


Number = TypeVar("Number", bound=float)


def within(name: str, value: Number | None, default: T, least: float, most: float) -> Number | T:
    if value is None:
        return default
    if not least <= value <= most:
        bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise RequestError(f"{name} must be {bounds}, not {value}.", param=name)
    return value
