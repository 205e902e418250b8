"""Renders a conversation with the model's chat template, in the Jinja sandbox of transformers."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from clover_serve.chat.conversation import Conversation, JsonObject, Message, SentImage, Tool, renderable
from clover_serve.chat.images import count_tokens
from clover_serve.chat.limits import check_characters
from clover_serve.chat.template_files import TemplateSource, unusable
from clover_serve.chat.thinking import EFFORTS, Effort, nearest_effort
from clover_serve.chat.tokenizer import END_THINK, IMAGE, THINK, TURN, Tokenizer
from clover_serve.core import ImageRules
from clover_serve.util.errors import RequestError, too_long
from clover_serve.weights.special_tokens import special_tokens

# With earlier reasoning dropped, each user message would rewrite the turns before it.
_DEFAULT_VARIABLES: JsonObject = {"preserve_thinking": True}
# The renderer's own arguments. A request that set them could replace the template itself.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "documents",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}
_HELLO = Conversation((Message("user", "Hello"),))
_TAG = re.compile(r"<[\w|/:=-]{1,40}>")
_INLINE_IMAGE = f"<|vision_start|>{IMAGE}<|vision_end|>"


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation."""

    tokens: tuple[int, ...]
    thinking: bool  # the prompt has opened the reasoning, so the reply starts inside it
    restore_positions: tuple[int, ...] = ()  # lengths of the prefixes that later prompts are likely to share
    images: tuple[tuple[int, SentImage], ...] = ()  # each with the start of its run of placeholders


class ChatTemplate:
    """A model's chat template, with the tokenizer for what it writes."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        tool_use: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        """`tool_use` takes the place of `source` when there are tools. `special_tokens` become variables."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would advise installing torch
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja: Any = render_jinja_template
        self.source, self._tool_use = source, tool_use or source
        self._tokenizer = tokenizer
        self._special_tokens = dict(special_tokens or {})
        # Some templates look in the messages for tags of their own, such as <|think_off|>. Quoting must spare those.
        markers = filter(tokenizer.is_plain, _TAG.findall(self.source + self._tool_use))
        self._markers = {tokenizer.quote(marker): marker for marker in markers}

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, file: Path | None = None) -> "ChatTemplate | None":
        """The template in `file`, or else the folder's, tried on one message. None if there is neither."""
        if not (found := TemplateSource.read(file) if file else TemplateSource.find(folder)):
            return None
        template = cls(found.default, tokenizer, found.tool_use, special_tokens(folder))
        try:
            prompt = template.encode(_HELLO)
        except RequestError as error:
            raise unusable(found.path, error.__cause__ or error) from error
        if "Hello" not in tokenizer.decode(prompt.tokens):  # as with a saved web page, or Ollama's own syntax
            raise unusable(found.path, "it does not write the messages")
        return template

    def encode(
        self, conversation: Conversation, context: int | None = None, rules: ImageRules | None = None
    ) -> Prompt:
        """The prompt for the assistant's next turn. Only the template's own text yields control tokens.

        Without `rules`, the model reads text only. Files must have been read: see `with_attachments_read`.
        """
        check_variables(conversation.variables)
        turns = renderable(conversation.messages)
        inputs = [
            [_message_json(turn, with_images=bool(rules)) for turn in turns],
            [_tool_json(tool) for tool in conversation.tools],
            self._variables(conversation),
            conversation.prefill,
            conversation.prefill_reasoning,
        ]
        check_characters(_characters(inputs))  # before rendering, which copies them several times
        messages, tools, variables, prefill, reasoning = self._quote(inputs)
        if prefill and not reasoning:
            variables["enable_thinking"] = False
        source, variables = self._tool_use if tools else self.source, self._special_tokens | variables
        if IMAGE not in source:  # as Clover's, which refuses an image as a part of a message
            messages = [
                message | {"content": _with_images_inline(message["content"])} for message in messages
            ]
        try:
            (text,), _ = self._render_jinja(
                [messages], tools or None, chat_template=source, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused the request: {error}", param="messages") from error
        thinking = text.rstrip().endswith(THINK)
        if thinking and reasoning:
            text += f"{reasoning.rstrip()}\n{END_THINK}\n\n" if prefill else reasoning
            thinking = not prefill
        text += prefill
        tokens = tuple(self._tokenizer.encode_quoted(text, context))
        images = [piece for turn in turns for piece in turn.pieces if isinstance(piece, SentImage)]
        if not (rules and images):
            return Prompt(tokens, thinking, self._restore_positions(tokens))
        counts = [count_tokens(image, rules) for image in images]
        if context and sum(counts) > 2 * context:
            raise too_long(len(tokens) + sum(counts) - len(counts), context)
        tokens, starts = self._expanded(tokens, counts)
        return Prompt(
            tokens, thinking, self._restore_positions(tokens), tuple(zip(starts, images, strict=True))
        )

    def thinks(self, conversation: Conversation) -> bool:
        """Whether the reply would start inside its reasoning, given these variables and this choice of thinking."""
        return self.encode(replace(conversation, messages=_HELLO.messages)).thinking

    @cached_property
    def efforts(self) -> tuple[Effort, ...]:
        """The levels of `reasoning_effort` that the template takes. Qwen3.8's refuses any but its own three."""
        known = []
        for effort in EFFORTS[1:] if "reasoning_effort" in self.source else ():
            with suppress(RequestError):
                self.encode(replace(_HELLO, variables={"reasoning_effort": effort, "enable_thinking": True}))
                known.append(effort)
        return tuple(known)

    def _variables(self, conversation: Conversation) -> JsonObject:
        variables, thinking = {**_DEFAULT_VARIABLES, **conversation.variables}, conversation.thinking
        if thinking.enabled is not None:
            variables["enable_thinking"] = thinking.enabled
        if thinking.effort and self.efforts:
            variables.setdefault("reasoning_effort", nearest_effort(thinking.effort, self.efforts))
        return variables

    def _expanded(self, tokens: tuple[int, ...], counts: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """The template writes one placeholder for an image, which needs one for each of its tokens."""
        placeholder = self._tokenizer.control_id(IMAGE)
        if tokens.count(placeholder) != len(counts):
            message = f"The chat template and the tokenizer do not give {IMAGE} for each image; use the model's own."
            raise RequestError(message, param="messages")
        expanded: list[int] = []
        starts: list[int] = []
        for token in tokens:
            if token == placeholder:
                starts.append(len(expanded))
                expanded += [token] * counts[len(starts) - 1]
            else:
                expanded.append(token)
        return tuple(expanded), starts

    def _restore_positions(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """The end of the system turn, the start of the last user message, and the start of the turn to come.

        Each lies just before a control token, where no later text can change how the prefix is tokenized. The
        last also serves a user who interrupts the reply, and sends a message in its place.
        """
        turn = self._tokenizer.control_id(TURN)
        heads = {
            at: self._tokenizer.decode(tokens[at + 1 : at + 8]) for at, t in enumerate(tokens) if t == turn
        }
        spoken = [at for at, head in heads.items() if head.startswith(("user\n", "assistant\n"))]
        asked = [at for at in spoken if re.match("user\n(?!<tool_response>)", heads[at])]
        return tuple(sorted({*spoken[:1], *asked[-1:], *spoken[-1:]} - {0}))

    def _quote(self, value: Any) -> Any:
        """A copy of a JSON value with every string quoted, keys included."""
        if isinstance(value, str):
            quoted = self._tokenizer.quote(value)
            for hidden, marker in self._markers.items() if quoted != value else ():
                quoted = quoted.replace(hidden, marker)
            return quoted
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return value


def _characters(value: Any) -> int:
    """The length of all the strings in a JSON value."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return (
        len(value)
        if isinstance(value, str)
        else sum(map(_characters, value))
        if isinstance(value, list)
        else 0
    )


def _message_json(message: Message, with_images: bool) -> JsonObject:
    fields: JsonObject = {"role": message.role, "content": message.content}
    if with_images and message.pieces:
        fields["content"] = [
            {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
            for piece in message.pieces
        ]
    if message.role == "assistant":
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields


def _with_images_inline(content: str | list[JsonObject]) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", _INLINE_IMAGE) for part in content)
    return content


def _tool_json(tool: Tool) -> JsonObject:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def check_variables(names: Iterable[str]) -> None:
    if reserved := _RESERVED.intersection(names):
        message = f"{min(reserved)!r} is not a template variable; remove it."
        raise RequestError(message, param="chat_template_kwargs")
