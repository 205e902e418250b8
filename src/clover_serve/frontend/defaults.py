"""A server's own defaults, which lie under what a request says and over what the model ships with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from clover_serve.chat.conversation import Conversation
from clover_serve.chat.thinking import EFFORT_BUDGETS, Thinking
from clover_serve.core import SamplingParams

NO_LIMIT = 2**31  # the engine clamps a limit to the room in the context


@dataclass(frozen=True)
class RequestDefaults:
    """The values of the fields that a request leaves out."""

    sampling: SamplingParams = field(default_factory=SamplingParams)
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def thinking(self) -> Thinking:
        switch = Thinking(self.chat_template_kwargs.get("enable_thinking"))
        return switch.over(Thinking.at(self.reasoning_effort, self.thinking_budget))

    def sampling_for(self, sent: SamplingParams) -> SamplingParams:
        """As in llama.cpp, -1 asks for a random seed or for no limit, whatever the default."""
        sampling = sent.with_defaults(self.sampling)
        return replace(
            sampling,
            seed=None if sampling.seed == -1 else sampling.seed,
            max_tokens=NO_LIMIT if sampling.max_tokens == -1 else sampling.max_tokens,
        )

    def conversation_for(self, sent: Conversation) -> Conversation:
        """A request that switches thinking on has chosen its own effort, and a low effort is its own limit."""
        asked, ours = sent.thinking, self.thinking
        if asked.enabled is not None:
            ours = Thinking(budget=None if asked.effort in EFFORT_BUDGETS else ours.budget)
        return replace(
            sent, thinking=asked.over(ours), variables={**self.chat_template_kwargs, **sent.variables}
        )
