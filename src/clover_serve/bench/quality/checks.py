"""The checks that are put to a server's chat route. Each is greedy, and leaves the penalties to the server."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

from tqdm import tqdm

from clover_serve.bench.client import Client, Json, RefusedError, TimedReply
from clover_serve.bench.prompts import PromptSizer
from clover_serve.bench.quality import CheckName, grading, material
from clover_serve.bench.quality.material import MATERIAL, TOOLS
from clover_serve.bench.quality.scorecard import Score, Scorecard
from clover_serve.util.errors import CloverError

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
THINKING_TOKENS = 4096
CALL_TOKENS = 256
QUICK_CASES = 4
RECALL_TOKENS = (1024, 4096, 16384, 32768)
RECALL_SLACK = 1.1  # a prompt can come out longer than was aimed for
LOSSLESS = ("auto", "dflash", "mtp", "spec")
DRAFT_WIDTH = 8  # fixed, so that tokens a cycle follow the model and not the machine


class Question(NamedTuple):
    """One request of a check, and the test of its reply."""

    messages: list[Json]
    is_right: Callable[[TimedReply], bool]
    max_tokens: int
    settings: Json


class UnableError(CloverError):
    """The model or the server cannot take a check. The message says why."""


class Evaluator:
    """Puts the checks to one server. `settings` go in every request."""

    def __init__(
        self, client: Client, health: Json, context: int | None, settings: Json, quick: bool
    ) -> None:
        self.client, self.health, self.context = client, health, context
        self.settings, self.quick = settings, quick
        self._probe = cache(self._probe_once)
        self._causal = cache(partial(self._write, "causal"))
        self._sizer: PromptSizer | None = None

    def run(self, checks: Sequence[CheckName], card: Scorecard) -> None:
        rows = [row for row in self._rows() if row[0] in checks]
        with tqdm(rows, unit="check", leave=False) as self._bar:
            for check, name, measure in self._bar:
                self._bar.set_description(f"{check} ({name})")
                try:
                    self._probe(False, False)  # first, as it finds out which fields the server takes
                    card.scores.append(measure(check, name))
                except (UnableError, RefusedError) as error:
                    reason = " ".join(str(error).replace(self.client.url, "").split())
                    card.scores.append(Score(check, name, "skipped", reason))
        if self.client.standard_only:
            card.about["settings"] = "the server refused extensions, so thinking is its default"

    def _rows(self) -> Iterator[tuple[CheckName, str, Callable[[CheckName, str], Score]]]:
        def graded(questions: Callable[[], Iterator[Question]], least: float | None = None) -> Any:
            return partial(self._grade, questions, least)

        yield "copy", "in a reply", graded(partial(self._copies, str))
        yield "copy", "in a code block", graded(partial(self._copies, material.fenced))
        yield "copy", "under a schema", graded(self._copies_as_json, 0.5)
        yield "copy", "in a tool call", graded(self._copies_in_calls, 0.5)
        yield "edit", "in a reply", graded(self._edits)
        yield "tools", "thinking", graded(partial(self._calls, thinking=True), 0.5)
        yield "tools", "not thinking", graded(partial(self._calls, thinking=False))
        yield "json", "asked for", graded(partial(self._extractions, enforced=False))
        yield "json", "under a schema", graded(partial(self._extractions, enforced=True), 0.25)
        for size in RECALL_TOKENS[: 1 if self.quick else None]:
            yield "recall", f"{size:,} tokens", graded(partial(self._needles, size), 0.3)
        for mode in [mode for mode in LOSSLESS if mode in self.health.get("modes", ())] or ["all"]:
            yield "modes", mode, self._compare_mode

    def _grade(
        self, questions: Callable[[], Iterator[Question]], least: float | None, check: CheckName, name: str
    ) -> Score:
        asked, misses = list(questions()), []
        for number, question in enumerate(asked, 1):
            self._bar.set_postfix_str(f"{number} of {len(asked)}")
            reply = self._ask(question.messages, question.max_tokens, question.settings)
            if not question.is_right(reply):
                misses.append(reply.text + "".join(map(str, reply.calls.values())))
        right, total = len(asked) - len(misses), len(asked)
        result, figures = f"{right} of {total}", {"right": float(right), "total": total}
        if least is None:
            return Score(check, name, "measured", result, "", figures, misses)
        needed = math.ceil(least * total)
        return Score(
            check, name, "ok" if right >= needed else "suspect", result, f">= {needed}", figures, misses
        )

    def _copies(self, form: Callable[[str], str]) -> Iterator[Question]:
        for text in self._cases("passages"):
            yield Question(material.copying(text, form), partial(grading.is_text, text), len(text) + 16, {})

    def _copies_as_json(self) -> Iterator[Question]:
        for text in self._cases("passages"):
            is_right, schema = (
                partial(grading.is_json, {"text": text}),
                material.response_format({"text": ""}),
            )
            yield Question(material.copying(text, material.as_json), is_right, len(text) + 32, schema)

    def _copies_in_calls(self) -> Iterator[Question]:
        self._require_tools()
        # The call is forced, since the copy is under test, and not the choice to call.
        forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        for text in self._cases("passages"):
            is_right = partial(grading.is_call, "write_file", {"path": "copy.txt", "text": text})
            yield Question(material.saving(text), is_right, CALL_TOKENS, forced)

    def _edits(self) -> Iterator[Question]:
        for case in self._cases("edits"):
            answer = case["text"].replace(case["old"], case["new"])
            yield Question(material.editing(**case), partial(grading.is_text, answer), len(answer) + 16, {})

    def _calls(self, thinking: bool) -> Iterator[Question]:
        self._require_tools()
        if self._probe(thinking, False).reasoned != thinking:
            raise UnableError("the model does not think" if thinking else "thinking cannot be switched off")
        settings = {"tools": TOOLS} | (THINKING if thinking else {})
        for case in self._cases("calls"):
            is_right = partial(grading.is_call, case.get("name"), case.get("arguments"))
            yield Question(material.chat(case["ask"]), is_right, CALL_TOKENS, settings)

    def _extractions(self, enforced: bool) -> Iterator[Question]:
        for case in self._cases("extractions"):
            settings = material.response_format(case["answer"]) if enforced else {}
            is_right = partial(grading.is_json, case["answer"])
            yield Question(material.extracting(case["ask"]), is_right, 96, settings)

    def _needles(self, size: int) -> Iterator[Question]:
        if self.context and size * RECALL_SLACK > self.context:
            raise UnableError(f"it does not fit the context of {self.context:,} tokens")
        if self._sizer is None:
            bare, sample = (self._send(material.recalling("garden", n)[0], 1, {}) for n in (1, 800))
            self._sizer = PromptSizer(bare.prompt_tokens)
            self._sizer.learn(800, sample.prompt_tokens)
        for room in material.NEEDLES:
            messages, pin = material.recalling(room, self._sizer.characters_for(size))
            yield Question(messages, partial(grading.holds_number, pin), 32, {})

    def _compare_mode(self, check: CheckName, mode: str) -> Score:
        if mode not in LOSSLESS:
            raise UnableError("only clover-serve lets a request choose the mode")
        pairs = list(zip(self._causal(), self._write(mode), strict=True))
        differing = [(causal, other) for causal, other in pairs if causal.token_ids != other.token_ids]
        margin = 0.01 if self.health["dtype"] == "float32" else 1.0  # in nats: what rounding can move
        ties = sum(grading.is_near_tie(*pair, margin) for pair in differing)
        cycles = sum(other.timings["cycles"] for _, other in pairs)
        per_cycle = sum(other.tokens - other.timings["first_n"] for _, other in pairs) / max(cycles, 1)
        same = len(pairs) - len(differing)
        parted = f", {ties} parted at a near-tie" if ties else ""
        return Score(
            check,
            mode,
            "ok" if ties == len(differing) else "suspect",
            f"{same} of {len(pairs)} as causal{parted}; {per_cycle:.2f} tokens a cycle",
            "as causal",
            {"right": same, "near_ties": ties, "total": len(pairs), "tokens_per_cycle": per_cycle},
            [other.text for _, other in differing],
        )

    def _write(self, mode: str) -> list[TimedReply]:
        """The penalties are off, since logprobs come before them and must show which tokens nearly tied."""
        settings: Json = {"decode": mode, "return_token_ids": True, **NO_PENALTIES}
        settings |= {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}
        if mode not in ("causal", "auto"):
            settings["draft_width"] = DRAFT_WIDTH
        tasks, tokens = (MATERIAL["tasks"][:1], 32) if self.quick else (MATERIAL["tasks"], 96)
        return [self._send(material.chat(task), tokens, settings) for task in tasks]

    def _cases(self, name: str) -> list[Any]:
        return list(MATERIAL[name][: QUICK_CASES if self.quick else None])

    def _require_tools(self) -> None:
        try:
            with_tools = self._probe(False, True)
        except CloverError as error:
            if self.health:
                raise
            raise UnableError(str(error)) from error  # some servers refuse tools with a 500
        if with_tools.prompt_tokens <= self._probe(False, False).prompt_tokens:
            raise UnableError("the model is not shown tools")

    def _probe_once(self, thinking: bool, tools: bool) -> TimedReply:
        """A few tokens, which show whether the model reasons and how long its prompt is."""
        settings: Json = (THINKING if thinking else {}) | ({"tools": TOOLS} if tools else {})
        send = partial(self._send, material.chat("What is 17 times 23?"), 8, settings)
        if not (settings or self.health.get("modes")):
            with suppress(RefusedError):
                return send()
            self.client.standard_only = True
        return send()

    def _ask(self, messages: list[Json], max_tokens: int, settings: Json) -> TimedReply:
        thinks = self._probe(False, False).reasoned or THINKING.items() <= settings.items()
        room = min(THINKING_TOKENS, (self.context or 2 * THINKING_TOKENS) // 2) if thinks else 0
        return self._send(messages, max_tokens + room, settings)

    def _send(self, messages: list[Json], max_tokens: int, settings: Json) -> TimedReply:
        thinking = {} if "chat_template_kwargs" in settings else NO_THINKING
        fixed = {"temperature": 0.0, "max_tokens": max_tokens}
        return self.client.chat(messages, fixed | thinking | self.settings | settings)
