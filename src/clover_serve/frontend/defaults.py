"""A server's own defaults, which lie under what a request says and over what the model ships with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from clover_serve.chat.conversation import Conversation
from clover_serve.core import SamplingParams

# The model has no levels of effort, so a level is a limit on its reasoning. Higher levels set none.
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}
NO_LIMIT = 2**31  # the engine clamps a limit to the room in the context


@dataclass(frozen=True)
class RequestDefaults:
    """The values of the fields that a request leaves out."""

    sampling: SamplingParams = field(default_factory=SamplingParams)
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, Any]:
        own = {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        return {**own, **self.chat_template_kwargs}

    @property
    def budget(self) -> int | None:
        effort_budget = EFFORT_BUDGETS.get(self.reasoning_effort or "")
        return effort_budget if self.thinking_budget is None else self.thinking_budget

    def sampling_for(self, sent: SamplingParams) -> SamplingParams:
        """As in llama.cpp, -1 asks for a random seed or for no limit, whatever the default."""
        sampling = sent.with_defaults(self.sampling)
        return replace(
            sampling,
            seed=None if sampling.seed == -1 else sampling.seed,
            max_tokens=NO_LIMIT if sampling.max_tokens == -1 else sampling.max_tokens,
        )

    def budget_for(self, conversation: Conversation, sent: int | None) -> int | None:
        """A request that switches thinking on has chosen its own effort."""
        if sent is not None:
            return sent
        return self.thinking_budget if "enable_thinking" in conversation.variables else self.budget
