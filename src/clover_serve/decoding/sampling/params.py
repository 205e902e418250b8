"""A request's sampling parameters, checked, and completed from the model's generation_config.json."""

import math
import secrets
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from llguidance import LLMatcher

from clover_serve.core import ImageSpan, ReplyTags, Request, SamplingAdvice, SamplingParams, ThinkingBudget
from clover_serve.model.config import TargetConfig
from clover_serve.util.errors import RequestError, too_long
from clover_serve.util.json_fields import JsonFields

MOST_BIAS = 100
LOWEST_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: dividing logits by less could overflow."""

QWEN_TOP_K, QWEN_TOP_P = 20, 0.95
"""Qwen's filters. Clover names none, and without any its long replies turn to junk."""

QWEN_ADVICE = SamplingAdvice(
    thinking=SamplingParams(temperature=0.6, top_k=QWEN_TOP_K, top_p=QWEN_TOP_P),
    not_thinking=SamplingParams(temperature=0.7, top_k=QWEN_TOP_K, top_p=0.8, presence_penalty=1.5),
)
"""Qwen3.5's advised sampling, which a model with no generation_config.json gets. Greedy, such models tend to loop."""

LONG_LIMIT = 4096
"""From this limit on, the `agent` controls close the reasoning in time to leave room for an answer."""
LEAST_ANSWER = 1024


class Penalties(NamedTuple):
    """What a token loses for having been used. The defaults change nothing."""

    presence: float = 0
    frequency: float = 0
    repetition: float = 1

    @classmethod
    def of(cls, params: SamplingParams) -> "Penalties":
        return cls(**given_penalties(params))


NO_PENALTIES = Penalties()


class Ramp(NamedTuple):
    """A bonus that grows from nothing at reply position `start` to its full size `window` positions later."""

    bonus: float
    start: int
    window: int


@dataclass(frozen=True)
class GenerationConfig:
    """The model's generation_config.json: its sampling defaults, its stop ids and Clover's rising bonuses."""

    sampling: SamplingParams  # for a reply that thinks
    sampling_without_thinking: SamplingParams
    ending: Ramp  # for the stop and pad ids
    think_end: Ramp
    stop_ids: frozenset[int]
    ending_ids: frozenset[int]
    think_end_id: int | None

    @classmethod
    def read(
        cls, fields: JsonFields, config: TargetConfig, advice: SamplingAdvice | None = None
    ) -> "GenerationConfig":
        """`advice` is the catalogue's for this model. `fields` holds the stop ids even if there is no file."""
        # Clover's config.json names one stop id, and it is not the one that ends a turn.
        stop_ids = frozenset(fields.integers("eos_token_id", config.vocabulary) or config.stop_ids)
        think_end_ids = fields.integers("dllm_think_end_token_id", config.vocabulary)
        think_end = Ramp(
            fields.number("dllm_think_end_bias", 0),
            fields.integer("dllm_think_end_start", 4096, least=0),
            fields.integer("dllm_think_end_window", 4096),
        )
        fields.require(len(think_end_ids) == 1 or not think_end.bonus, "dllm_think_end_token_id", "one token")
        sampling = SamplingParams(
            max_tokens=None if fields.get("max_new_tokens") is None else fields.integer("max_new_tokens"),
            temperature=fields.number("temperature", 1, most=100) if fields.flag("do_sample", False) else 0,
            top_k=fields.integer("top_k", 0, least=-1),
            top_p=fields.number("top_p", 1, most=1),
            min_p=fields.number("min_p", 0, most=1),
            presence_penalty=fields.number("presence_penalty", 0, least=-2, most=2),
            frequency_penalty=fields.number("frequency_penalty", 0, least=-2, most=2),
            repetition_penalty=fields.number("repetition_penalty", 1, least=1e-3, most=2),
        )
        if advice is None and fields.values.keys() <= {"eos_token_id"}:
            advice = QWEN_ADVICE
        thinking, not_thinking = with_advice(sampling, fields, advice) if advice else (sampling, sampling)
        return cls(
            thinking,
            not_thinking,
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


@dataclass(frozen=True, kw_only=True)
class ResolvedParams(SamplingParams):
    """SamplingParams with the model's defaults filled in, and what else a sequence needs of its request."""

    max_tokens: int
    seed: int
    temperature: float  # 0: greedy
    top_k: int  # 0: no limit
    top_p: float
    min_p: float

    prompt: tuple[int, ...]
    prompt_logprobs: bool
    images: tuple[ImageSpan, ...]
    grammar: str | None
    matcher: LLMatcher | None
    tags: ReplyTags | None
    thinking_budget: ThinkingBudget | None
    stop_ids: frozenset[int]
    own_penalties: Penalties  # those that the request set
    default_penalties: Penalties  # and the rest, which are the model's
    ending: Ramp
    think_end: Ramp

    @property
    def penalties(self) -> Penalties:
        return Penalties.of(self)

    @property
    def window(self) -> int | None:
        """How many of the last tokens the penalties count, the prompt's included. None: they count the reply."""
        if self.repeat_last_n is None or self.penalties == NO_PENALTIES:
            return None
        return len(self.prompt) + self.max_tokens if self.repeat_last_n == -1 else self.repeat_last_n

    @property
    def tokens_without_bonus(self) -> int:
        """How many of the reply's first tokens are sure to get none."""
        return min(
            (ramp.start for ramp in (self.ending, self.think_end) if ramp.bonus), default=self.max_tokens
        )

    @property
    def spares_quotes(self) -> bool:
        """Whether a token that continues a quote of the prompt goes unpenalized. Own penalties spare none."""
        return self.tags is not None and self.own_penalties == NO_PENALTIES != self.default_penalties

    @classmethod
    def resolve(
        cls, request: Request, defaults: GenerationConfig, vocabulary: int, context: int
    ) -> "ResolvedParams":
        check_prompt(request.prompt, vocabulary, context)
        check_ranges(request, vocabulary)
        asked, tags, budget = request.sampling, request.tags, request.thinking_budget
        closed = defaults.think_end_id in request.prompt[-2:]  # a raw prompt that ends in "</think>\n\n"
        thinking = tags.thinking if tags else not (request.thinking_off or closed)
        models_own = defaults.sampling if thinking else defaults.sampling_without_thinking
        if asked.repeat_last_n == 0:
            asked = replace(asked, **{f"{name}_penalty": off for name, off in NO_PENALTIES._asdict().items()})
        params = asked.with_defaults(models_own)
        if tags and is_unfiltered(asked, models_own):
            params = replace(params, top_k=QWEN_TOP_K, top_p=QWEN_TOP_P)
        room = context - len(request.prompt)
        limit, top_k, temperature = params.max_tokens or room, params.top_k or 0, params.temperature or 0
        if tags and limit >= LONG_LIMIT:
            budget = leaving_room(budget, tags, min(limit, room))
        params = replace(
            params,
            max_tokens=min(limit, room),
            seed=secrets.randbits(64) if asked.seed is None else asked.seed,
            temperature=0 if top_k == 1 or temperature < LOWEST_TEMPERATURE else temperature,
            top_k=top_k if 0 < top_k < vocabulary else 0,
        )
        return cls(
            **vars(params),
            prompt=request.prompt,
            prompt_logprobs=request.prompt_logprobs,
            images=request.images,
            grammar=request.grammar,
            matcher=request.matcher,
            tags=tags,
            thinking_budget=budget,
            stop_ids=frozenset() if asked.ignore_eos else defaults.stop_ids,
            own_penalties=Penalties.of(asked),
            default_penalties=Penalties.of(models_own)._replace(
                **{name: getattr(NO_PENALTIES, name) for name in given_penalties(asked)}
            ),
            ending=defaults.ending._replace(bonus=0) if asked.ignore_eos else defaults.ending,
            think_end=defaults.think_end if thinking else defaults.think_end._replace(bonus=0),
        )


def with_advice(shipped: SamplingParams, fields: JsonFields, advice: SamplingAdvice) -> SamplingAdvice:
    """The defaults with and without thinking: the advice, except where the file chooses otherwise.

    A model ships the values that are advised for thinking. Any other value is a user's edit, and holds in both.
    """
    named = {"temperature" if name == "do_sample" else name for name in fields.values}
    advised = vars(advice.thinking)
    edits = {name: value for name, value in vars(shipped).items() if name in named and value != advised[name]}
    return SamplingAdvice(*(replace(each.with_defaults(shipped), **edits) for each in advice))


def given_penalties(params: SamplingParams) -> dict[str, float]:
    """The penalties that are set, under their names in Penalties."""
    values = {name: getattr(params, f"{name}_penalty") for name in Penalties._fields}
    return {name: value for name, value in values.items() if value is not None}


def is_unfiltered(asked: SamplingParams, defaults: SamplingParams) -> bool:
    """Whether neither the request nor the model chose a filter. Naming one is a choice, even at a neutral value."""
    unnamed = asked.top_k is None and asked.top_p is None and asked.min_p is None
    return unnamed and defaults.top_k in (0, -1) and defaults.top_p == 1 and defaults.min_p == 0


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


def check_ranges(request: Request, vocabulary: int) -> None:
    for option in fields(SamplingParams):
        if isinstance(value := getattr(request.sampling, option.name), int | float):
            check_range(option.name, value, *option.metadata["range"])
    for token, bias in request.sampling.logit_bias:
        check_range("logit_bias", token, 0, vocabulary - 1)
        check_range("logit_bias", bias, -math.inf, MOST_BIAS)
    if budget := request.thinking_budget:
        check_range("thinking_budget", budget.tokens, 0, math.inf)
        check_range("thinking_budget", budget.end_id, 0, vocabulary - 1)


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise RequestError(f"{name} must be {bounds}, not {value}.", param=name)
