"""The benchmark's protocol: its tests, their order and their settings. It follows Kapitsa's harness."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from tqdm import tqdm

from clover_serve.bench import prompts, rates
from clover_serve.bench.client import Client, Json, RefusedError, TimedReply
from clover_serve.bench.report import TITLES, Report, Row, Test
from clover_serve.util.errors import CloverError

COMMON = {
    "chat_template_kwargs": {"enable_thinking": False},
    "reasoning_effort": "none",
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repeat_penalty": 1.0,
}
SAMPLED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": 1}
MAX_CACHED_TOKENS = 16
PROBE_TOKENS = 128
CALL_TOKENS = 48
AGENT_OVERHEAD = 512  # tokens, for the tool's description, the task and the call
CONTEXT_SLACK = 64  # for a prompt that comes out a little long, and diffusion's last block


@dataclass(frozen=True)
class BenchPlan:
    """The lengths, in tokens, and the repeats of a benchmark's tests."""

    task: str = prompts.LONG_TASK
    reply: int = 512
    runs: int = 5
    warm_up_prompt: int = 2900  # 0: none
    warm_up_runs: int = 3
    edit_file: int = 2560  # 0: none. Its start is then out of the sight of a drafter with a window
    prefills: tuple[int, ...] = (4133, 16286)
    prefill_reply: int = 256
    follow_ups: tuple[str, ...] = prompts.FOLLOW_UPS
    pause_seconds: float = 1.0
    contexts: tuple[int, ...] = ()
    concurrency: tuple[int, ...] = ()
    agents: tuple[int, ...] = ()  # how many at once
    agent_prefix: int = 16286

    def __str__(self) -> str:
        def sampling(settings: Json) -> str:
            return ", ".join(f"{name} {value:g}" for name, value in settings.items())

        agents = f"; agents share a prefix of up to {self.agent_prefix:,} tokens" if self.agents else ""
        return (
            f"{sampling(SAMPLED)} (greedy: {sampling(GREEDY)}); no penalties; thinking off; "
            f"replies of {self.reply} tokens; {self.runs} run{'s' * (self.runs != 1)} of each decode{agents}"
        )


QUICK = BenchPlan(
    task=prompts.SHORT_TASK,
    reply=64,
    runs=1,
    warm_up_prompt=0,
    warm_up_runs=0,
    edit_file=0,
    prefills=(256,),
    prefill_reply=1,
    follow_ups=(),
    agent_prefix=512,
)

T = TypeVar("T")
Step = tuple[str, Callable[[], object]]


def measure(client: Client, plan: BenchPlan, report: Report, name: str, decoders: Sequence[str] = ()) -> None:
    """Add one server's rows to the report: a set for each mode of clover-serve, or one set under `name`."""
    health = client.health() or {}
    offered = health.get("modes") or []
    if unknown := [mode for mode in decoders if mode not in offered]:
        choice = f"Choose from {', '.join(offered)}" if offered else "Leave out --modes and --decode"
        raise CloverError(f"This server and model do not offer the mode {unknown[0]}. {choice}.")
    context = health.get("context") if offered else None
    if client.model is None:
        listed = client.first_model()
        client.model, context = listed["id"], context or listed.get("max_model_len")
    report.about.setdefault("model", client.model)
    if offered:
        report.about["engine"] = "{kernels} kernels, {dtype}, {device}, context {context:,}".format(**health)
    report.about["settings"] = str(plan)

    run = _Run(client, plan, report, context)
    steps: list[Step] = [("warm-up", run.warm_up)]
    for mode in decoders or offered or [None]:
        steps += run.steps(mode or name, mode)
    with tqdm(steps, unit="step", leave=False) as bar:
        for title, step in bar:
            bar.set_description(title)
            step()
    if client.standard_only:
        report.about["settings"] += ". The server refused extensions, so top_k and thinking are its defaults"


class _Run:
    """The tests, run on one server. `mode` is None if it is not ours, and then it gets none of our extras."""

    def __init__(self, client: Client, plan: BenchPlan, report: Report, context: int | None) -> None:
        self.client, self.plan, self.report, self.context = client, plan, report, context
        self.sizer = prompts.PromptSizer(overhead=0)

    def steps(self, subject: str, mode: str | None) -> Iterator[Step]:
        plan = self.plan

        def test(
            name: Test, size: int, action: Callable[[Row, str | None], None], runs: int = 1
        ) -> list[Step]:
            row = Row(subject, name, size)
            return [
                (f"{subject}: {TITLES[name].format(size)}", partial(self._record, row, mode, action))
            ] * runs

        yield from [(f"{subject}: warm-up", partial(self._write, mode, SAMPLED))] * plan.warm_up_runs
        yield from test("sampled", 0, self._decode, plan.runs)
        yield from test("greedy", 0, self._decode, plan.runs)
        if plan.edit_file:
            yield from test("edit", plan.edit_file, self._edit, plan.runs)
        for size in plan.prefills:
            # The shortest prefill shrinks to fit a small context; the others are skipped.
            fitted = self._fitted(size, self._prefill_room) if size == min(plan.prefills) else size
            yield from test("prefill", fitted, self._prefill)
        for size in plan.contexts:
            yield from test("context", size, self._decode_in_context)
        for count in plan.concurrency:
            yield from test("concurrency", count, self._decode_together)
        for count in plan.agents:
            yield from test("agent", count, self._agent_turns)

    def warm_up(self) -> None:
        """Also finds out which fields the server takes, and how its tokenizer measures our source code."""
        probe = prompts.conversation(prompts.QUESTION, characters=1)
        try:
            reply = self._chat(None, probe, GREEDY, 1)
        except RefusedError:
            self.client.standard_only = True
            reply = self._chat(None, probe, GREEDY, 1)
        self.sizer = prompts.PromptSizer(reply.prompt_tokens)
        self._read(None, self._fitted(reply.prompt_tokens + PROBE_TOKENS, 1), 1)
        if self.plan.warm_up_prompt:
            # A guess from so short a probe can be a third out, so leave room for that.
            self._read(None, self._fitted(self.plan.warm_up_prompt * 3 // 2, 64) * 2 // 3, 64)
            with suppress(RefusedError):  # not every server takes tools
                self._chat(
                    None, prompts.conversation(prompts.TOOL_TASK), SAMPLED | {"tools": [prompts.TOOL]}, 64
                )

    def _record(self, row: Row, mode: str | None, action: Callable[[Row, str | None], None]) -> None:
        if not any(row is other for other in self.report.rows):
            self.report.rows.append(row)
        try:
            action(row, mode)
        except RefusedError as error:
            row.note(f"Refused: {error}")
        if mode and row.runs and (memory := (self.client.health() or {}).get("memory")):
            row.runs["peak_gb"] = [memory["peak_bytes"] / 1e9]

    def _decode(self, row: Row, mode: str | None) -> None:
        self._add_decode(row, mode, self._write(mode, GREEDY if row.test == "greedy" else SAMPLED))

    def _edit(self, row: Row, mode: str | None) -> None:
        if not self._fits(row, row.size + self.plan.reply):  # line numbers can double a listing
            return
        characters = self.sizer.characters_for(self.sizer.overhead + row.size)
        settings = SAMPLED | ({"return_token_ids": True} if mode else {})
        reply = self._chat(mode, prompts.edit(characters), settings, self.plan.reply)
        if not reply.pieces:
            row.note("A reply held no text where the edit was due. That run is left out.")
            return
        self._add_decode(row, mode, reply)
        if not prompts.is_edit(reply.text, characters):
            row.note(
                "A reply was mostly not the edit that was asked for, so its rate says little about edits."
            )

    def _prefill(self, row: Row, mode: str | None) -> None:
        if not self._fits(row, self._prefill_room):
            return
        messages, reply = self._read(mode, row.size, self.plan.prefill_reply)
        self._add_prefill(row, reply)
        later = Row(row.subject, "follow-up", row.size)
        for question in self.plan.follow_ups:
            messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": question}]
            time.sleep(self.plan.pause_seconds)
            reply = self._chat(mode, messages, SAMPLED, self.plan.prefill_reply // 4)
            if _counts(later, reply):
                later.add(first_token_s=reply.first_token_seconds)
        if self.plan.follow_ups:
            self.report.rows.append(later)

    def _decode_in_context(self, row: Row, mode: str | None) -> None:
        if self._fits(row, self.plan.reply):
            extra = len(self.plan.task) - len(prompts.QUESTION)
            reply = self._write(mode, SAMPLED, max(1, self.sizer.characters_for(row.size) - extra))
            self._add_prefill(row, reply)
            self._add_decode(row, mode, reply)

    def _decode_together(self, row: Row, mode: str | None) -> None:
        replies, seconds = _at_once(lambda _: self._write(mode, SAMPLED), row.size)
        for reply in replies:
            self._add_decode(row, mode, reply)
        if not any(reply.reasoned for reply in replies):
            row.add(total_tps=sum(reply.tokens for reply in replies) / seconds)
            row.runs["first_token_s"] = [reply.first_token_seconds for reply in replies]

    @cached_property
    def _agent_system(self) -> Json:
        """One for all modes and streams, as an agent's side requests and workers share theirs."""
        size = self._fitted(self.plan.agent_prefix, self._agent_room)
        return prompts.conversation("", self.sizer.characters_for(size))[0]

    def _agent_turns(self, row: Row, mode: str | None) -> None:
        """Each stream asks for a tool call, and then for an edit of the file that it read."""
        if not self._fits(row, self._agent_room):
            return
        system, settings = self._agent_system, SAMPLED | {"tools": [prompts.TOOL]}
        characters = self.sizer.characters_for(self.sizer.overhead + self.plan.reply * 9 // 8)
        self._chat(mode, prompts.agent_turns(system, 0, characters)[0], settings, 1)  # caches the prefix

        def turns(stream: int) -> tuple[TimedReply, TimedReply]:
            asked, read = prompts.agent_turns(system, stream, characters)
            return self._chat(mode, asked, settings, CALL_TOKENS), self._chat(
                mode, read, settings, self.plan.reply
            )

        pairs, seconds = _at_once(turns, row.size)
        if not all(_counts(row, reply) for pair in pairs for reply in pair):
            return
        row.add(total_tps=sum(reply.tokens for pair in pairs for reply in pair) / seconds)
        for _, edit in pairs:
            row.add(
                prompt_tokens=edit.prompt_tokens, cached_percent=100 * edit.cached_tokens / edit.prompt_tokens
            )
            if edit.pieces:
                self._add_decode(row, mode, edit)
                row.add(first_token_s=edit.first_token_seconds)
            else:
                row.note("A reply held no text where the edit was due, so it counts only in the total.")

    def _add_decode(self, row: Row, mode: str | None, reply: TimedReply) -> None:
        if not _counts(row, reply):
            return
        rate = rates.decode_rate(reply)
        row.add(decode_tps=rate.tokens_per_second, **rates.cycle_costs(reply, mode))
        if rate.includes_prompt:
            row.note("A reply came in one piece, so its rate includes the prompt's time.")
        if reply.tokens < self.plan.reply:
            row.note(f"A reply ended before its {self.plan.reply} tokens.")
        if rates.loops(reply.text):
            row.note("A reply mostly repeated itself, which makes drafting look better than it is.")

    def _add_prefill(self, row: Row, reply: TimedReply) -> None:
        if reply.cached_tokens > MAX_CACHED_TOKENS:
            row.note("Void: part of the prompt came from the server's cache.")
        elif _counts(row, reply):
            row.add(prefill_tps=rates.prefill_rate(reply), first_token_s=reply.first_token_seconds)
            row.add(prompt_tokens=reply.prompt_tokens)
            if abs(reply.prompt_tokens - row.size) > max(row.size / 100, 32):
                row.note(f"The prompt came to {reply.prompt_tokens:,} tokens.")

    def _write(self, mode: str | None, sampling: Json, characters: int = 0) -> TimedReply:
        settings = sampling | ({"ignore_eos": True, "return_token_ids": True} if mode else {})
        return self._chat(mode, prompts.conversation(self.plan.task, characters), settings, self.plan.reply)

    def _read(self, mode: str | None, size: int, max_tokens: int) -> tuple[list[Json], TimedReply]:
        characters = self.sizer.characters_for(size)
        messages = prompts.conversation(prompts.QUESTION, characters)
        reply = self._chat(mode, messages, SAMPLED, max_tokens)
        self.sizer.learn(characters, reply.prompt_tokens)
        return messages, reply

    def _chat(self, mode: str | None, messages: list[Json], settings: Json, max_tokens: int) -> TimedReply:
        extras = {"decode": mode} if mode else {}
        return self.client.chat(messages, {**COMMON, **settings, **extras, "max_tokens": max_tokens})

    @property
    def _prefill_room(self) -> int:
        return self.plan.prefill_reply * (1 + len(self.plan.follow_ups))

    @property
    def _agent_room(self) -> int:
        return 3 * self.plan.reply + AGENT_OVERHEAD

    def _fitted(self, size: int, room: int) -> int:
        """`size`, or the longest prompt that leaves `room` tokens in the context."""
        return size if self.context is None else max(1, min(size, self.context - room - CONTEXT_SLACK))

    def _fits(self, row: Row, room: int) -> bool:
        if self.context is not None and row.size + room + CONTEXT_SLACK > self.context:
            row.note(f"Skipped: it does not fit the context of {self.context:,} tokens.")
            return False
        return True


def _at_once(work: Callable[[int], T], streams: int) -> tuple[list[T], float]:
    """Each stream's result, and the seconds to finish them all."""
    start, pool = time.perf_counter(), ThreadPoolExecutor(streams)
    try:
        results = list(pool.map(work, range(streams)))
    finally:
        pool.shutdown(wait=False)  # Ctrl-C goes on to stop the server, which ends these requests
    return results, time.perf_counter() - start


def _counts(row: Row, reply: TimedReply) -> bool:
    if reply.reasoned:
        row.note("Void: a reply held reasoning, although thinking was switched off. That run is left out.")
    return not reply.reasoned
