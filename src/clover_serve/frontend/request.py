"""The one request that every protocol is translated into, and how it becomes the engine's requests."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from clover_serve.chat.choice import ToolChoice
from clover_serve.chat.conversation import Conversation
from clover_serve.chat.deltas import Content, Delta, text_of
from clover_serve.chat.formats import OutputFormat, TextFormat
from clover_serve.chat.grammar import ReplyGrammar, reply_grammar
from clover_serve.chat.infill import Infill, InfillParser, infill_prompt
from clover_serve.chat.limits import MAX_REPLIES, MAX_SCORES, check_characters
from clover_serve.chat.parser import ChatParser, NoReply, OutputParser, PlainParser
from clover_serve.chat.template import Prompt
from clover_serve.chat.tokenizer import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL, Tokenizer
from clover_serve.core import ControlsName, Fences, ReplyTags, Request, SamplingParams, ThinkingBudget
from clover_serve.frontend.message import CallCollector
from clover_serve.frontend.model import LoadedModel
from clover_serve.frontend.truncation import truncated
from clover_serve.util.errors import RequestError

log = logging.getLogger(__name__)

TOOLS_WITHOUT_THINKING = (
    "A request has tools, and thinking is off. Clover then tends to explain instead of calling: one published "
    "test found 25% of its calls right without thinking, and 90% with it."
)
TRUNCATED = "A prompt did not fit the context, so its oldest part was left out. --context sets the size."
MAX_CHOICES = 16  # replies to one prompt
REPLY_ROOM = 4096  # tokens that a prompt leaves for the reply, where we choose what it holds

ReplyCheck = Callable[[Sequence[Delta]], None]
RawPrompt = str | Sequence[int] | Infill
"""A prompt that no template renders. Text and tokens are continued as they are."""


@dataclass(frozen=True)
class GenerationRequest:
    """A request in no protocol's terms."""

    prompt: Conversation | RawPrompt
    sampling: SamplingParams  # a limit of 0 has only the prompt read
    stop: Sequence[str] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    output_format: OutputFormat | None = None
    raw_thinking_budget: int | None = None  # for a raw prompt that has opened the reasoning
    n: int = 1  # how many replies to each prompt
    more_prompts: Sequence[RawPrompt] = ()  # their replies follow the first prompt's
    prompt_logprobs: bool = False  # score a raw prompt's own tokens too
    truncate: bool = False  # a chat or an infill that is too long loses its oldest part, and is not refused
    conversation_key: str | None = None
    controls: ControlsName | None = None
    # Tell of the prompt's progress, accepted drafts, and diffusion's unfinished blocks.
    progress: bool = False


class PreparedChoice(NamedTuple):
    """One reply's work: the engine's request, and how to read what comes back."""

    request: Request
    parser: OutputParser
    check: ReplyCheck | None = None  # raises RequestError for a reply that breaks its schema
    truncated: bool = False  # the prompt lost its oldest part


class _PreparedPrompt(NamedTuple):
    """The same for all the replies to one prompt."""

    request: Request
    new_parser: Callable[[], OutputParser]
    check: ReplyCheck | None
    truncated: bool


def prepare(asked: GenerationRequest, loaded: LoadedModel) -> list[PreparedChoice]:
    """The work for each choice. Too slow for the event loop."""
    loaded.check_ids([token for token, _ in asked.sampling.logit_bias], "logit_bias")
    asked = replace(asked, sampling=loaded.defaults.sampling_for(asked.sampling))
    prompts = [asked.prompt, *asked.more_prompts]
    if len(prompts) * asked.n > MAX_REPLIES:
        raise RequestError(f"That makes over {MAX_REPLIES} replies; send fewer prompts.", param="prompt")
    check_characters(sum(len(prompt) for prompt in prompts if isinstance(prompt, str)))
    work = [choice for prompt in prompts for choice in _choices(replace(asked, prompt=prompt), loaded)]
    scored = sum(len(request.prompt) for request, *_ in work if request.prompt_logprobs)
    if scored * (1 + (asked.sampling.logprobs or 0)) > MAX_SCORES:
        message = (
            f"That makes over {MAX_SCORES:,} logprobs; send fewer prompts, or ask for fewer alternatives."
        )
        raise RequestError(message, param="logprobs")
    return work


def _choices(asked: GenerationRequest, loaded: LoadedModel) -> list[PreparedChoice]:
    if isinstance(asked.prompt, Conversation):
        request, new_parser, check, cut = _chat(asked, asked.prompt, loaded)
    else:
        request, new_parser, check, cut = _completion(asked, asked.prompt, loaded)
    if cut:
        loaded.warn_once(log, TRUNCATED)
    if asked.sampling.max_tokens == 0:
        request, new_parser = replace(request, sampling=replace(request.sampling, max_tokens=1)), NoReply
    if request.grammar:
        if asked.sampling.ignore_eos and not isinstance(asked.output_format, TextFormat):
            raise RequestError("A constrained reply has to end; leave ignore_eos out.", param="ignore_eos")
        request = replace(request, matcher=loaded.engine.compile(request.grammar))
    if controls_of(asked, loaded) == "agent":
        think_end, call_start, call_end = map(
            loaded.tokenizer.control_id, (END_THINK, TOOL_CALL, END_TOOL_CALL)
        )
        thinking = not request.thinking_off and loaded.tokenizer.last_thinking_tag(request.prompt) == THINK
        fences = _fences(asked.prompt, thinking, loaded.tokenizer)
        code = isinstance(asked.prompt, Infill)
        request = replace(request, tags=ReplyTags(thinking, think_end, call_start, call_end, fences, code))
    sampling = request.sampling
    seeds = [None if sampling.seed is None else sampling.seed + choice for choice in range(asked.n)]
    requests = (
        replace(request, sampling=replace(sampling, seed=seed), progress=asked.progress) for seed in seeds
    )
    return [PreparedChoice(each, new_parser(), check, cut) for each in requests]


def _fences(prompt: Conversation | RawPrompt, thinking: bool, tokenizer: Tokenizer) -> Fences:
    prefill = ""
    if isinstance(prompt, Conversation):
        prefill = prompt.prefill_reasoning if thinking else prompt.prefill
    return Fences(tokenizer.fence_marks, tokenizer.spelling, prefill.encode(errors="replace"))


def controls_of(asked: GenerationRequest, loaded: LoadedModel) -> ControlsName:
    """Raw completions and the threshold rule are how people reproduce the authors' results."""
    reproduces = not isinstance(asked.prompt, Conversation | Infill) or asked.sampling.accept == "threshold"
    return asked.controls or loaded.controls or ("checkpoint" if reproduces else "agent")


def _completion(asked: GenerationRequest, raw: RawPrompt, loaded: LoadedModel) -> _PreparedPrompt:
    tokenizer, cut = loaded.tokenizer, False
    parser: Callable[[], OutputParser]
    if isinstance(raw, Infill):
        room = _prompt_room(loaded) if asked.truncate else None
        prompt, cut = infill_prompt(raw, tokenizer, loaded.engine.info.context, room)
        parser, last_tag = partial(InfillParser, raw, asked.stop), END_THINK
    else:
        prompt = Prompt(tuple(loaded.encode(raw) if isinstance(raw, str) else raw), thinking=False)
        parser, last_tag = partial(PlainParser, asked.stop), tokenizer.last_thinking_tag(prompt.tokens) or ""
    grammar = check = None
    if asked.output_format is not None:
        warn = partial(loaded.warn_once, log)
        built = reply_grammar(tokenizer, warn, thinking=False, output_format=asked.output_format)
        grammar, check = built.text, _reply_check(built)
    request = Request(
        prompt.tokens,
        asked.sampling,
        restore_positions=prompt.restore_positions,
        prompt_logprobs=asked.prompt_logprobs,
        thinking_off=last_tag == END_THINK,
        thinking_budget=_budget(asked.raw_thinking_budget, tokenizer)
        if last_tag == THINK and not grammar
        else None,
        grammar=grammar,
    )
    return _PreparedPrompt(request, parser, check, cut)


def _chat(asked: GenerationRequest, conversation: Conversation, loaded: LoadedModel) -> _PreparedPrompt:
    choice, tokenizer = asked.tool_choice, loaded.tokenizer
    tools = choice.callable(conversation.tools)
    thinking = loaded.defaults.conversation_for(conversation).thinking
    prompt, shows_tools, cut = _render(asked, conversation, loaded)
    if tools and thinking.enabled is False:
        loaded.warn_once(log, TOOLS_WITHOUT_THINKING)

    grammar = check = None
    narrowed = tools and (choice.names is not None or any(tool.strict or tool.input_format for tool in tools))
    must_call = choice.mode == "required"
    if must_call or narrowed or asked.output_format is not None:
        if conversation.prefill and asked.output_format is not None:
            message = "A reply that must fit a format cannot be prefilled; end on a user message."
            raise RequestError(message, param="messages")
        built = reply_grammar(
            tokenizer,
            partial(loaded.warn_once, log),
            thinking=prompt.thinking,
            output_format=asked.output_format,
            tools=tools,
            must_call=must_call,
            parallel=choice.parallel,
            checks_calls=not choice.best_effort,
        )
        grammar, tools, check = built.text, built.tools, _reply_check(built)

    bias = dict(asked.sampling.logit_bias)
    if shows_tools and not tools and (call_id := tokenizer.control_id(TOOL_CALL)) is not None:
        bias[call_id] = -math.inf
    limit = thinking.limit(loaded.template.efforts if loaded.template else ())

    request = Request(
        prompt.tokens,
        replace(asked.sampling, logit_bias=tuple(bias.items())),
        images=loaded.decode_images(prompt),
        restore_positions=prompt.restore_positions,
        thinking_off=not prompt.thinking,
        thinking_budget=_budget(limit, tokenizer) if prompt.thinking else None,
        grammar=grammar,
    )
    parser = partial(
        ChatParser,
        thinking=prompt.thinking,
        tools=tools,
        stop=asked.stop,
        max_calls=None if choice.parallel else 1,
        constrained=grammar is not None,
        prefilled=bool(conversation.prefill_reasoning if prompt.thinking else conversation.prefill),
        verbatim=isinstance(asked.output_format, TextFormat) and not must_call,
    )
    return _PreparedPrompt(request, parser, check, cut)


def _reply_check(built: ReplyGrammar) -> ReplyCheck | None:
    def check(deltas: Sequence[Delta]) -> None:
        calls = CallCollector().add(deltas)
        for function in (call["function"] for call in calls if "function" in call):
            if check_call := built.call_checks.get(function["name"]):
                check_call(function["arguments"])
        if built.check and not calls:
            built.check(text_of(deltas, Content))

    return check if built.check or built.call_checks else None


def _budget(limit: int | None, tokenizer: Tokenizer) -> ThinkingBudget | None:
    end_id = tokenizer.control_id(END_THINK)
    return None if limit is None or end_id is None else ThinkingBudget(limit, end_id)


def _prompt_room(loaded: LoadedModel) -> int:
    context = loaded.engine.info.context
    return context - max(min(REPLY_ROOM, context // 8), 1)


def _render(
    asked: GenerationRequest, conversation: Conversation, loaded: LoadedModel
) -> tuple[Prompt, bool, bool]:
    """The prompt, whether it shows any tools, and whether it was truncated."""
    key, context = asked.conversation_key, loaded.engine.info.context
    if asked.truncate:
        prompt, cut = truncated(
            loaded.read_attachments(conversation), loaded.render, _prompt_room(loaded), context
        )
        return prompt, bool(conversation.tools), cut
    if key and not conversation.tools and (recalled := loaded.recall.tools(key, conversation)):
        prompt = loaded.render(replace(conversation, tools=recalled))
        if len(prompt.tokens) <= _prompt_room(loaded):
            return prompt, True, False
    prompt = loaded.render(conversation)
    if key and conversation.tools and len(prompt.tokens) < context:  # which also bounds the memory kept
        loaded.recall.remember(key, conversation)
    return prompt, bool(conversation.tools), False
